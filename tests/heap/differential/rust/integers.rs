//! Integers of every width.

use super::case::*;

macro_rules! of_any_sign {
    ($($t:ty),*) => {[$(cases! {
        |a: $t, b: $t| (a.overflowing_add(b), a.saturating_add(b), a.checked_add(b));
        |a: $t, b: $t| (a.overflowing_sub(b), a.saturating_sub(b), a.checked_sub(b));
        |a: $t, b: $t| (a.overflowing_mul(b), a.saturating_mul(b), a.checked_mul(b));
        |a: $t, b: $t, c: $t| a.wrapping_mul(b).wrapping_add(c);
        |a: $t, b: $t| a.checked_div(b);
        |a: $t, b: $t| a.checked_rem(b);
        |a: $t, b: $t| (a.checked_div_euclid(b), a.checked_rem_euclid(b));
        |a: $t| (a / 7, a % 10, a / 16, a % 64, a / <$t>::MAX);
        |a: $t, b: $t| (a.abs_diff(b), a.midpoint(b), a.overflowing_neg());
        |a: $t, b: $t, c: $t| (a.cmp(&b), a.min(b), a.max(c), a.clamp(b.min(c), b.max(c)));
        |a: $t, n: u8| (a.wrapping_shl(n.into()), a.checked_shl(n.into()), a.unbounded_shl(n.into()));
        |a: $t, n: u8| (a.wrapping_shr(n.into()), a.checked_shr(n.into()), a.unbounded_shr(n.into()));
        |a: $t, n: u32| (a.rotate_left(n), a.rotate_right(n), a.rotate_left(3), a.rotate_right(8));
        |a: $t, n: u8| (a >> 3 & 15, a << 2 >> 5, a >> (<$t>::BITS - 3) & 31, a.wrapping_shr(n.into()) & 7);
        |a: $t| (a.count_ones(), a.leading_zeros(), a.trailing_zeros(), a.leading_ones(), a.trailing_ones());
        |a: $t| (a.swap_bytes(), a.reverse_bits(), a.to_be_bytes());
        |a: $t, n: u8| (a.overflowing_pow(n.into()), a.saturating_pow(u32::from(n) % 8));
        |a: $t| a.max(1).isqrt();
        |a: $t, b: $t| (a.checked_ilog2(), a.checked_ilog10(), a.checked_ilog(b));
        |a: $t| (a as i8 as i64, a as u16 as i128, a as i32 as u128, u8::try_from(a).ok(), i64::try_from(a).ok());
        |a: $t| bits(a as f32);
        |a: $t| bits(a as f64);
        // SAFETY: the float is in the integer's range.
        |a: f32| (<$t>::MIN as f32..<$t>::MAX as f32).contains(&a).then(|| unsafe { a.to_int_unchecked::<$t>() });
        // SAFETY: the float is in the integer's range.
        |a: f64| (<$t>::MIN as f64..<$t>::MAX as f64).contains(&a).then(|| unsafe { a.to_int_unchecked::<$t>() });
    }),*]};
}

pub static CASES: &[&[Case]] = &of_any_sign!(u8, i8, u16, i16, u32, i32, u64, i64, u128, i128);

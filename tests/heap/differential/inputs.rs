//! Seeded inputs, among which edge cases are common.

use fastrand::Rng;

use super::shared::case::{Input, Kind};

pub fn draw(kinds: &[Kind], count: usize) -> Vec<Input> {
    let mut rng = Rng::with_seed(1);
    let mut input =
        || std::array::from_fn(|index| kinds.get(index).map_or(0, |&kind| bits_of(kind, &mut rng)));
    (0..count).map(|_| input()).collect()
}

fn bits_of(kind: Kind, rng: &mut Rng) -> u128 {
    match kind {
        Kind::Unsigned(bits) | Kind::Signed(bits) => integer(bits, rng),
        Kind::F32 if rng.bool() => float(8, 23, rng),
        Kind::F32 => (everyday(rng) as f32).to_bits().into(),
        Kind::F64 if rng.bool() => float(11, 52, rng),
        Kind::F64 => everyday(rng).to_bits().into(),
        Kind::Seed => rng.u64(..).into(),
    }
}

fn integer(bits: u32, rng: &mut Rng) -> u128 {
    let mut power = || 1u128 << rng.u32(..bits);
    let (first, second) = (power(), power());
    let number = match rng.u8(..6) {
        0 => rng.u128(..4),
        1 => (1 << (bits - 1)) + rng.u128(..3) - 1,
        2 => first + rng.u128(..3) - 1,
        // At or beside a tie, when it is rounded to a float.
        3 => {
            (first | first >> [23, 52][rng.usize(..2)] & second | first >> [24, 53][rng.usize(..2)])
                + rng.u128(..2)
        }
        4 => rng.u128(..first),
        _ => rng.u128(..),
    };
    (if rng.u8(..4) == 0 { number.wrapping_neg() } else { number }) & u128::MAX >> (128 - bits)
}

/// Zeros, subnormals, infinities, NaNs and powers of two, and any other bits.
fn float(exponent_bits: u32, fraction_bits: u32, rng: &mut Rng) -> u128 {
    let (top, full) = ((1 << exponent_bits) - 1, (1 << fraction_bits) - 1);
    let exponents = [0, 1, top - 1, top, top / 2 - 4 + rng.u128(..132), rng.u128(..=top), rng.u128(..=top)];
    let fractions = [0, 0, 1, full, rng.u128(..=full), rng.u128(..=full)];
    let (exponent, fraction) = (rng.choice(exponents).unwrap(), rng.choice(fractions).unwrap());
    (u128::from(rng.bool()) << exponent_bits | exponent) << fraction_bits | fraction
}

fn everyday(rng: &mut Rng) -> f64 {
    match rng.u8(..3) {
        0 => f64::from(rng.i8(..)) / 4.0,
        1 => f64::from(rng.i16(..)) * 0.37,
        _ => (rng.f64() - 0.5) * 2f64.powi(rng.i32(-8..70)),
    }
}

pub fn show(kinds: &[Kind], input: &Input) -> String {
    let shown = kinds.iter().zip(input).map(|(kind, &bits)| match *kind {
        Kind::Unsigned(_) => bits.to_string(),
        Kind::Signed(width) => ((bits << (128 - width)) as i128 >> (128 - width)).to_string(),
        Kind::F32 => format!("{:?}", f32::from_bits(bits as u32)),
        Kind::F64 => format!("{:?}", f64::from_bits(bits as u64)),
        Kind::Seed => format!("Seed({bits})"),
    });
    shown.collect::<Vec<_>>().join(", ")
}

//! The crate num-bigint.

use num_bigint::{BigInt, BigUint};

use super::case::*;

/// Long enough, at times, for Karatsuba's multiplication.
fn big(seed: Seed) -> BigUint {
    BigUint::new(seed.up_to(90).map(|number| number as u32).collect())
}

pub static CASES: &[&[Case]] = &[cases! {
    |s: Seed, t: Seed| big(s) * big(t);
    |s: Seed, t: Seed| big(s) / (big(t) + 1u8);
    |s: Seed, a: i128, n: u8| (BigInt::from(a) - BigInt::from(big(s))) << n;
}];

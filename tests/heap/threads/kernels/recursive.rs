//! Recursive jobs, which the tests also run on the CPU.

use alloc::{boxed::Box, collections::BTreeMap, vec::Vec};
use core::hint::black_box;

fn hash(numbers: impl Iterator<Item = u64>) -> u64 {
    numbers.fold(1, |hash, number| (hash ^ number).wrapping_mul(0x100_0000_01b3))
}

/// Sorts `len` numbers in each of three ways.
pub fn sorted_digest(seed: u32, len: u32) -> u64 {
    let numbers = || (0..len).map(|k| hash([seed.into(), k.into(), 0].into_iter()) >> 20 & 0xffff);
    let (mut stable, mut unstable) = (Vec::from_iter(numbers()), Vec::from_iter(numbers()));
    stable.sort();
    unstable.sort_unstable();
    let tree: BTreeMap<_, _> = numbers().zip(0..).collect();
    hash(
        stable
            .into_iter()
            .chain(unstable)
            .chain(tree.into_iter().map(|(key, value): (u64, u64)| key ^ value)),
    )
}

/// Each level has an array of its own.
pub fn descend(seed: u64, depth: u32) -> u64 {
    let mut level = black_box([seed; 16]);
    if depth > 0 {
        level[seed as usize % 16] = descend(seed + 1, depth - 1);
    }
    hash(black_box(level).into_iter())
}

/// Each closure calls the one before it.
pub fn descend_by_pointers(seed: u64, depth: u32) -> u64 {
    let mut chain: Box<dyn Fn(u64) -> u64> = Box::new(|number| number);
    for level in 0..depth {
        chain = black_box(Box::new(move |number| hash([chain(number), level.into()].into_iter())));
    }
    chain(seed)
}

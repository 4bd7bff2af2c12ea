//! The exact search for the block count with the least waste.
//!
//! A row is one item for each thread of one block. `blocks` blocks take `ceil(rows / blocks)` turns
//! and so cover `blocks * turns` rows: the least waste is the least such product.

use std::cmp::Reverse;

use super::factors::divisors;

/// The longest list of candidates that is tried one by one.
const MAX_CANDIDATES: u64 = 1 << 18;

/// The best count in `fewest..=most`, ties going to more. All three are at least 1.
pub(super) fn best_blocks(rows: u64, fewest: u64, most: u64) -> u64 {
    let turns = rows.div_ceil(most)..=rows.div_ceil(fewest);
    if most - fewest <= MAX_CANDIDATES {
        best_of(rows, fewest..=most)
    } else if turns.end() - turns.start() <= MAX_CANDIDATES {
        // Of the counts that take the same turns, the smallest covers the least.
        best_of(rows, turns.map(|turns| rows.div_ceil(turns).max(fewest)))
    } else {
        by_factoring(rows, fewest, most)
    }
}

fn best_of(rows: u64, candidates: impl Iterator<Item = u64>) -> u64 {
    let best = candidates.min_by_key(|&blocks| (blocks * rows.div_ceil(blocks), Reverse(blocks)));
    best.expect("the range is not empty")
}

/// Finds the first cover from `rows` up with a divisor in the range. About one number in
/// `fewest / (most - fewest)` has one, so this suits the wide ranges that a scan does not.
fn by_factoring(rows: u64, fewest: u64, most: u64) -> u64 {
    let best =
        (rows..).find_map(|cover| divisors(cover, most).into_iter().max().filter(|&best| best >= fewest));
    best.expect("`fewest` divides one of any `fewest` numbers in a row")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn factoring_agrees_with_a_scan(rows in 1..1u64 << 40, fewest in 1..3000u64, width in 0..3000u64) {
            let most = fewest + width;
            prop_assert_eq!(by_factoring(rows, fewest, most), best_of(rows, fewest..=most));
        }
    }
}

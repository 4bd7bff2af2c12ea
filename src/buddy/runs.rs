//! What a block knows of the free runs inside it.

use std::{iter, ops::Range};

/// The units in a smallest block, which has one bit for each.
pub(super) const LEAF: usize = u64::BITS as usize;

/// The lengths of the free runs at a block's start and end, and of its longest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Runs {
    head: u32,
    tail: u32,
    longest: u32,
}

impl Runs {
    pub(super) const TAKEN: Self = Self { head: 0, tail: 0, longest: 0 };

    /// A block of `len` units that are all free, or all taken.
    pub(super) fn whole(len: usize, free: bool) -> Self {
        let len = if free { len as u32 } else { 0 };
        Self { head: len, tail: len, longest: len }
    }

    pub(super) fn of_leaf(free: u64) -> Self {
        let longest = in_leaf(free).map(|run| run.len() as u32).max().unwrap_or(0);
        Self { head: free.trailing_ones(), tail: free.leading_ones(), longest }
    }

    /// The parent of two buddies of `half` units each. If both are wholly free, so is it.
    pub(super) fn join(low: Self, high: Self, half: usize) -> Self {
        Self {
            head: low.head + if low.head() == half { high.head } else { 0 },
            tail: high.tail + if high.tail() == half { low.tail } else { 0 },
            longest: low.longest.max(high.longest).max(low.tail + high.head),
        }
    }

    /// Whether a block of `len` units is free, unless it is split.
    pub(super) fn whole_state(self, len: usize) -> Option<bool> {
        (self.longest == 0 || self.longest() == len).then_some(self.longest != 0)
    }

    pub(super) fn head(self) -> usize {
        self.head as usize
    }

    pub(super) fn tail(self) -> usize {
        self.tail as usize
    }

    pub(super) fn longest(self) -> usize {
        self.longest as usize
    }
}

/// The runs of set bits, lowest first.
pub(super) fn in_leaf(mut free: u64) -> impl Iterator<Item = Range<usize>> {
    iter::from_fn(move || {
        if free == 0 {
            return None;
        }
        let start = free.trailing_zeros() as usize;
        // The carry runs through the lowest run, and sets the bit after it.
        let carried = free.wrapping_add(1 << start);
        free &= carried;
        Some(start..carried.trailing_zeros() as usize)
    })
}

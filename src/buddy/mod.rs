//! The buddy system over plain offsets.
//!
//! A binary tree halves the units `0..capacity` into buddies. A block is split when part of it
//! changes hands, and two buddies merge as soon as both are free. A split block also remembers the
//! free runs at its ends, so a request is not rounded to a power of two: it takes the lowest run of
//! adjacent free blocks that holds it.

#![forbid(unsafe_code)]

#[cfg(any(all(test, not(loom)), fuzzing))]
pub(crate) mod model;
mod runs;

use std::ops::Range;

use runs::{LEAF, Runs};

/// The most units, so that a run's length fits a `u32`.
pub(crate) const MAX_UNITS: usize = 1 << 31;

/// Which units are free. All start out taken.
#[derive(Debug)]
pub(crate) struct Buddy {
    /// Block 1 is the root, and the halves of block `i` are `2i` and `2i + 1`. What lies below a
    /// block that is wholly free or wholly taken is stale until that block is split again.
    blocks: Vec<Runs>,
    /// The free units of the smallest blocks: `leaves[i]` belongs to block `leaves.len() + i`.
    leaves: Vec<u64>,
}

/// A node of the tree: the units `start..start + len`.
#[derive(Clone, Copy)]
struct Block {
    index: usize,
    start: usize,
    len: usize,
}

impl Block {
    fn end(self) -> usize {
        self.start + self.len
    }

    fn halves(self) -> [Self; 2] {
        let len = self.len / 2;
        let low = Self { index: 2 * self.index, start: self.start, len };
        [low, Self { index: low.index + 1, start: low.end(), len }]
    }
}

impl Buddy {
    pub(crate) fn new() -> Self {
        Self { blocks: vec![Runs::TAKEN; 2], leaves: vec![0] }
    }

    /// Makes room for at least `units`. The new ones are taken.
    pub(crate) fn cover(&mut self, units: usize) {
        assert!(units <= MAX_UNITS);
        while self.root().len < units {
            // The old tree becomes the lower half of a new root.
            let mut blocks = vec![Runs::TAKEN; 2 * self.blocks.len()];
            for level in (0..self.blocks.len().ilog2()).map(|depth| 1 << depth) {
                blocks[2 * level..3 * level].copy_from_slice(&self.blocks[level..2 * level]);
            }
            blocks[1] = Runs::join(blocks[2], Runs::TAKEN, self.root().len);
            self.blocks = blocks;
            self.leaves.resize(2 * self.leaves.len(), 0);
        }
    }

    /// Takes the lowest `len` free units that start at a multiple of `align`, a power of two.
    pub(crate) fn allocate(&mut self, len: usize, align: usize) -> Option<usize> {
        let start = self.find(self.root(), len, align)?;
        self.set(self.root(), &(start..start + len), false);
        Some(start)
    }

    /// Takes exactly these units, if all of them are free.
    pub(crate) fn claim(&mut self, units: Range<usize>) -> bool {
        let is_free = self.is_free(&units);
        if is_free {
            self.set(self.root(), &units, false);
        }
        is_free
    }

    /// Frees taken units: a whole allocation, or any part of one.
    pub(crate) fn free(&mut self, units: Range<usize>) {
        self.set(self.root(), &units, true);
    }

    pub(crate) fn is_free(&self, units: &Range<usize>) -> bool {
        self.run_end(units.start) >= units.end
    }

    pub(crate) fn longest_run(&self) -> usize {
        self.blocks[1].longest()
    }

    /// The first taken unit at or after `unit`.
    pub(crate) fn run_end(&self, unit: usize) -> usize {
        self.next(self.root(), unit, false).unwrap_or(self.root().len.max(unit))
    }

    /// The maximal free runs, in order.
    pub(crate) fn free_runs(&self) -> impl Iterator<Item = Range<usize>> {
        let run_from = |unit| self.next(self.root(), unit, true).map(|start| start..self.run_end(start));
        std::iter::successors(run_from(0), move |run| run_from(run.end))
    }

    fn root(&self) -> Block {
        Block { index: 1, start: 0, len: self.leaves.len() * LEAF }
    }

    fn leaf(&self, block: Block) -> u64 {
        self.leaves[block.start / LEAF]
    }

    /// Descends without turning back, unless `align` rules out a run that is long enough.
    fn find(&self, block: Block, len: usize, align: usize) -> Option<usize> {
        let fit = |run: Range<usize>| {
            let start = (run.start + align - 1) & !(align - 1);
            (start + len <= run.end).then_some(start)
        };
        let runs = self.blocks[block.index];
        if runs.longest() < len {
            return None;
        }
        if let Some(start) = fit(block.start..block.start + runs.head()) {
            return Some(start);
        }
        if runs.head() == block.len {
            return None;
        }
        if block.len == LEAF {
            let mut free = runs::in_leaf(self.leaf(block));
            return free.find_map(|run| fit(block.start + run.start..block.start + run.end));
        }
        let [low, high] = block.halves();
        let across = high.start - self.blocks[low.index].tail()..high.start + self.blocks[high.index].head();
        self.find(low, len, align).or_else(|| fit(across)).or_else(|| self.find(high, len, align))
    }

    /// The first unit of `block`, at or after `from`, that is free (or taken, if not `free`).
    fn next(&self, block: Block, from: usize, free: bool) -> Option<usize> {
        let from = from.max(block.start);
        if from >= block.end() {
            return None;
        }
        if let Some(state) = self.blocks[block.index].whole_state(block.len) {
            return (state == free).then_some(from);
        }
        if block.len == LEAF {
            let matching = if free { self.leaf(block) } else { !self.leaf(block) } >> (from - block.start);
            return (matching != 0).then(|| from + matching.trailing_zeros() as usize);
        }
        block.halves().into_iter().find_map(|half| self.next(half, from, free))
    }

    /// Frees or takes the part of `units` that lies in `block`.
    fn set(&mut self, block: Block, units: &Range<usize>, free: bool) {
        let (start, end) = (units.start.max(block.start), units.end.min(block.end()));
        if start >= end {
            return;
        }
        let whole_state = self.blocks[block.index].whole_state(block.len);
        self.blocks[block.index] = if end - start == block.len {
            Runs::whole(block.len, free)
        } else if block.len == LEAF {
            let before = whole_state.map_or(self.leaf(block), |free| if free { u64::MAX } else { 0 });
            let mask = ((1 << (end - start)) - 1) << (start - block.start);
            let after = if free { before | mask } else { before & !mask };
            self.leaves[block.start / LEAF] = after;
            Runs::of_leaf(after)
        } else {
            let [low, high] = block.halves();
            if let Some(state) = whole_state {
                self.blocks[low.index..=high.index].fill(Runs::whole(low.len, state));
            }
            if start < high.start {
                self.set(low, units, free);
            }
            if end > high.start {
                self.set(high, units, free);
            }
            Runs::join(self.blocks[low.index], self.blocks[high.index], low.len)
        };
    }
}

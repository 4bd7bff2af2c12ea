//! The buddy system over plain offsets.
//!
//! A binary tree halves the units `0..capacity` into buddies. A block is split when part of it
//! changes hands, and two buddies merge as soon as both are free. A split block also remembers the
//! free runs at its ends, so a request is not rounded to a power of two: it takes the lowest run of
//! adjacent free blocks that holds it.
//!
//! ```text
//! |               split: head 0, tail 6, longest 6                |
//! |    split: head 0, tail 2      |             free              |
//! |     taken     |     free      |
//! ```

#![forbid(unsafe_code)]

#[cfg(any(all(test, not(loom)), fuzzing))]
pub(crate) mod model;
mod runs;

use std::{mem, ops::Range};

use runs::{LEAF, Runs};

/// The most units, so that a run's length fits a `u32`.
pub(crate) const MAX_UNITS: usize = 1 << 31;

/// How many blocks a search for an aligned run looks at. Any number of runs can be long enough and
/// yet start badly, so after that it settles for one that is long enough wherever it starts.
const ALIGNED_SEARCH_STEPS: usize = 1024;

/// Which units are free. All start out taken.
#[derive(Debug)]
pub(crate) struct Buddy {
    /// Block 1 is the root, and the halves of block `i` are `2i` and `2i + 1`. Every block below one that
    /// is wholly free or wholly taken reads as taken. Block 0 is written and never read.
    blocks: Vec<Runs>,
    /// The free units of the smallest blocks, while they are split: `leaves[i]` belongs to block
    /// `leaves.len() + i`.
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

    /// The lowest `len` free units that start at a multiple of `align`, a power of two. Among very many
    /// runs that start badly, it is the lowest with `align - 1` units to spare.
    #[inline]
    pub(crate) fn find(&self, len: usize, align: usize) -> Option<usize> {
        if align == 1 {
            return self.first_fit(len);
        }
        let exact = self.aligned_fit(self.root(), len, align, &mut { ALIGNED_SEARCH_STEPS });
        exact.or_else(|| Some(self.first_fit(len + align - 1)?.next_multiple_of(align)))
    }

    /// Takes what [`Self::find`] finds.
    #[inline]
    pub(crate) fn allocate(&mut self, len: usize, align: usize) -> Option<usize> {
        self.find(len, align).inspect(|&start| self.set::<false>(start..start + len))
    }

    /// Takes as many times `len` units as the lowest run that holds them once has, up to `count` times.
    pub(crate) fn allocate_several(&mut self, len: usize, count: usize) -> Option<Range<usize>> {
        let start = self.first_fit(len)?;
        let count = if count > 1 { count.min((self.run_end(start) - start) / len) } else { count };
        self.set::<false>(start..start + count * len);
        Some(start..start + count * len)
    }

    /// Takes exactly these units, if all of them are free.
    pub(crate) fn claim(&mut self, units: Range<usize>) -> bool {
        let is_free = self.is_free(&units);
        if is_free {
            self.set::<false>(units);
        }
        is_free
    }

    /// Frees units that are all taken: a whole allocation, or any part of one.
    pub(crate) fn free(&mut self, units: Range<usize>) {
        debug_assert!(self.next(self.root(), units.start, true).is_none_or(|free| free >= units.end));
        self.set::<true>(units);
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

    /// The start of the free run that ends at `unit`, or `unit` if the one before it is taken.
    pub(crate) fn run_start(&self, unit: usize) -> usize {
        let (mut block, mut start) = (self.root(), 0);
        if unit > block.len {
            return unit;
        }
        // `start` is where the run that ends at the block's start begins.
        loop {
            match self.blocks[block.index].whole_state(block.len) {
                _ if unit == block.start => return start,
                Some(free) => return if free { start } else { unit },
                None if block.len == LEAF => {
                    let before = unit - block.start;
                    let free = (self.leaf(block) << (LEAF - before)).leading_ones() as usize;
                    return if free == before { start } else { unit - free };
                }
                None => {}
            }
            let [low, high] = block.halves();
            let tail = self.blocks[low.index].tail();
            if unit > high.start && tail < low.len {
                start = high.start - tail;
            }
            block = if unit > high.start { high } else { low };
        }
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

    /// Descends without turning back.
    fn first_fit(&self, len: usize) -> Option<usize> {
        if self.longest_run() < len {
            return None;
        }
        let mut block = self.root();
        while self.blocks[block.index].head() < len {
            if block.len == LEAF {
                return runs::in_leaf(self.leaf(block))
                    .find(|run| run.len() >= len)
                    .map(|run| block.start + run.start);
            }
            let (half, [low, high]) = (block.len / 2, self.halves_of(block.index));
            let is_past_low = low.longest() < len;
            if is_past_low & (low.tail() + high.head() >= len) {
                return Some(block.start + half - low.tail());
            }
            // Arithmetic, since a branch here would be mispredicted at every other level.
            let step = usize::from(is_past_low);
            block = Block { index: 2 * block.index + step, start: block.start + step * half, len: half };
        }
        Some(block.start)
    }

    /// Turns back where `align` rules out a run that is long enough, until it has used up its `steps`.
    fn aligned_fit(&self, block: Block, len: usize, align: usize, steps: &mut usize) -> Option<usize> {
        *steps = steps.checked_sub(1)?;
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
        self.aligned_fit(low, len, align, steps)
            .or_else(|| fit(across))
            .or_else(|| self.aligned_fit(high, len, align, steps))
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

    /// Frees or takes units that are all in the other state. It climbs from the leaves at their two ends, and
    /// marks the blocks between those paths as wholes.
    fn set<const FREE: bool>(&mut self, units: Range<usize>) {
        if units.is_empty() {
            return;
        }
        let last = units.end - 1;
        let (mut low, mut high) = (self.leaves.len() + units.start / LEAF, self.leaves.len() + last / LEAF);
        let (from_first, to_last) = (u64::MAX << (units.start % LEAF), u64::MAX >> (LEAF - 1 - last % LEAF));
        if low == high {
            self.set_in_leaf::<FREE>(low, from_first & to_last);
        } else {
            self.set_in_leaf::<FREE>(low, from_first);
            self.set_in_leaf::<FREE>(high, to_last);
        }
        let mut len = LEAF;
        while low / 2 != high / 2 {
            // A buddy on the inner side lies within the units. Block 0 stands in for one on the outer side.
            self.blocks[(low + 1) * (1 - low % 2)] = Runs::whole(len, FREE);
            self.blocks[(high - 1) * (high % 2)] = Runs::whole(len, FREE);
            (low, high) = (low / 2, high / 2);
            self.join::<FREE>(low, len);
            self.join::<FREE>(high, len);
            len *= 2;
        }
        while low > 1 && self.join::<FREE>(low / 2, len) {
            (low, len) = (low / 2, 2 * len);
        }
    }

    fn set_in_leaf<const FREE: bool>(&mut self, index: usize, mask: u64) {
        if !FREE {
            self.split_down_to(index);
        }
        let place = index - self.leaves.len();
        let whole = self.blocks[index].whole_state(LEAF);
        let before = whole.map_or(self.leaves[place], |free| if free { u64::MAX } else { 0 });
        self.leaves[place] = if FREE { before | mask } else { before & !mask };
        self.blocks[index] = Runs::of_leaf(self.leaves[place]);
    }

    /// Splits the free block above a leaf that has a free unit, if the leaf is only part of one.
    fn split_down_to(&mut self, leaf: usize) {
        let mut levels = 0;
        while self.blocks[leaf >> levels].longest() == 0 {
            levels += 1;
        }
        for level in (0..levels).rev() {
            let low = (leaf >> level) & !1;
            self.blocks[low..low + 2].fill(Runs::whole(LEAF << level, true));
        }
    }

    /// Brings a block up to date with its halves of `half` units, which merge if both are free. Says
    /// whether it changed.
    #[inline(always)]
    fn join<const MAY_MERGE: bool>(&mut self, index: usize, half: usize) -> bool {
        let [low, high] = self.halves_of(index);
        let joined = Runs::join(low, high, half);
        if MAY_MERGE && joined.longest() == 2 * half {
            self.blocks[2 * index..2 * index + 2].fill(Runs::TAKEN);
        }
        mem::replace(&mut self.blocks[index], joined) != joined
    }

    #[inline(always)]
    fn halves_of(&self, index: usize) -> [Runs; 2] {
        self.blocks.as_chunks().0[index]
    }
}

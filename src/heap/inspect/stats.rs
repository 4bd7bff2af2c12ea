//! What a heap tells about its memory.

#![forbid(unsafe_code)]

use std::{cell::Cell, fmt};

use super::census::Census;
use crate::{
    alloc::pool::{MemoryRange, RangeState, Snapshot},
    error::Result,
    heap::layout::{CLASSES, PAGE_BYTES, Page, class_bytes},
};

/// What a [`KernelHeap`](crate::KernelHeap) holds. Sizes are in bytes. It prints as a summary.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeapStats {
    /// As [`KernelHeap::size`](crate::KernelHeap::size).
    pub size: u64,
    /// The greatest `size` since the heap was made or reset.
    pub peak: u64,
    /// In live blocks, each at its usable size.
    pub in_use: u64,
    /// In free pages, which serve any size, in free slots, which serve only their class, and in free cells of
    /// chunks, which serve only Rust's `GlobalHeap`. A slab that stayed open when it emptied counts as free pages.
    pub free: u64,
    /// The largest block that `malloc` can give now, without growing.
    pub largest_free: u64,
    /// The number of live blocks.
    pub blocks: u64,
    /// How many calls gave null since the heap was made or reset.
    pub failures: u64,
    /// How often a kernel in checked mode passed a block that was free already.
    pub double_frees: u64,
    /// How often a kernel in checked mode passed a pointer that was not a block of this heap.
    pub foreign_pointers: u64,
    /// The part of `in_use` that Rust kernels cut from their threads' chunks.
    pub in_chunks: u64,
    /// The size classes that have live blocks, smallest first. What neither they nor chunks have of `in_use` is
    /// blocks of whole pages.
    pub classes: Vec<ClassStats>,
}

/// The slabs of one size class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClassStats {
    /// The usable size of each block.
    pub block_size: u64,
    /// The number of live blocks.
    pub blocks: u64,
    /// The number of free slots.
    pub free_slots: u64,
}

impl fmt::Display for HeapStats {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { in_use, free, largest_free, blocks, failures, double_frees, foreign_pointers, .. } = self;
        write!(out, "{in_use} B in {blocks} blocks, {free} B free, largest free block {largest_free} B, ")?;
        write!(out, "{failures} failures, {double_frees} double frees, {foreign_pointers} foreign pointers")?;
        write!(out, "\n{:>10} B in all, and {} at the peak", self.size, self.peak)?;
        if self.in_chunks > 0 {
            write!(out, "\n{:>10} B in chunks", self.in_chunks)?;
        }
        self.classes.iter().try_for_each(|ClassStats { block_size, blocks, free_slots }| {
            write!(out, "\n{block_size:>10} B: {blocks} live, {free_slots} free")
        })
    }
}

impl Census {
    pub(in crate::heap) fn stats(&self) -> Result<HeapStats> {
        let mut stats = HeapStats {
            failures: self.control.failures.value,
            double_frees: self.control.double_frees.value,
            foreign_pointers: self.control.foreign_pointers.value,
            ..HeapStats::default()
        };
        let mut add_free = |size: usize, count: usize| {
            stats.free += (size * count) as u64;
            stats.largest_free = stats.largest_free.max((size * count.min(1)) as u64);
        };
        let class =
            |kind: usize| ClassStats { block_size: class_bytes(kind) as u64, ..ClassStats::default() };
        let mut classes: Vec<_> = (1..=CLASSES).map(class).collect();
        let (mut next_page, mut free_cells) = (0, 0);
        self.check(|span| {
            add_free((span.page - next_page) * PAGE_BYTES, 1);
            if span.is_chunks {
                stats.in_chunks += (span.live * span.block_bytes) as u64;
                free_cells += (span.slots - span.live) * span.block_bytes;
            } else {
                add_free(span.block_bytes, span.slots - span.live);
            }
            stats.in_use += (span.live * span.block_bytes) as u64;
            stats.blocks += span.blocks as u64;
            if let Some(kind) = span.class {
                classes[kind - 1].blocks += span.live as u64;
                classes[kind - 1].free_slots += (span.slots - span.live) as u64;
            }
            next_page = span.page + span.pages;
        })?;
        add_free((self.region.pages as usize - next_page) * PAGE_BYTES, 1);
        classes.retain(|class| class.blocks > 0);
        Ok(HeapStats { classes, free: stats.free + free_cells as u64, ..stats })
    }

    /// `fetch` gives the records of a list of the heap's pages. Only slabs with free slots need theirs.
    pub(in crate::heap) fn snapshot(
        &self,
        fetch: impl FnOnce(&[usize]) -> Result<Vec<Page>>,
    ) -> Result<Snapshot> {
        let mut spans = Vec::new();
        self.check(|span| spans.push(span))?;
        let partial = spans.iter().filter(|span| span.live < span.slots).map(|span| span.page);
        let records = fetch(&partial.collect::<Vec<_>>())?;
        let mut records = records.iter();

        let mut ranges: Vec<MemoryRange> = Vec::new();
        let reached = Cell::new(self.region.base);
        let mut extend_to = |end: u64, state: RangeState| {
            let (address, len) = (reached.get(), (end - reached.replace(end)) as usize);
            match ranges.last_mut() {
                Some(last) if last.state == state && last.address + last.len as u64 == address => {
                    last.len += len
                }
                _ if len > 0 => ranges.push(MemoryRange { address, len, state }),
                _ => {}
            }
        };
        for span in spans {
            let start = self.region.page_address(span.page);
            let slot_end = |slot: usize| start + ((slot + 1) * span.block_bytes) as u64;
            extend_to(start, RangeState::Free);
            if span.slots == 0 {
                reached.set(self.region.page_address(span.page + span.pages));
            } else if span.live == span.slots {
                extend_to(slot_end(span.slots - 1), RangeState::Used);
            } else if let Some(record) = records.next() {
                for slot in 0..span.slots {
                    let state = if record.is_taken(slot) { RangeState::Used } else { RangeState::Cached };
                    extend_to(slot_end(slot), state);
                }
            }
            extend_to(self.region.page_address(span.page + span.pages), RangeState::Cached);
        }
        extend_to(self.region.page_address(self.region.pages as usize), RangeState::Free);
        Ok(Snapshot::new(ranges))
    }
}

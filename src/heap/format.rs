//! Writes the metadata of pages that a heap gains or loses.

use std::{mem::offset_of, ops::Range};

use super::{
    KernelHeap,
    layout::{Control, Counter, GROUP_PAGES, Group, PAGE_BYTES, Page, RUN_LENGTHS, Region, SETS, State},
};
use crate::{error::Result, sys::driver::linear};

impl KernelHeap {
    /// Writes the metadata of `region`'s pages from `first` on as free, and keeps that of those before.
    /// Wherever it fails, no page of a live block has been marked free.
    pub(super) fn format(&self, region: Region, first: usize) -> Result<()> {
        let context = self.memory.context();
        let lowest = region.group_address(region.groups() - 1);
        let kept = match first.div_ceil(GROUP_PAGES) {
            0 => region.base,
            groups => region.group_address(groups - 1),
        };
        let cursors = region.control_address() + offset_of!(Control, cursors) as u64;
        // SAFETY: all of it is this heap's metadata or its new pages, which the caller has mapped and waited for. A heap
        // under the sanitizer has no holes.
        unsafe {
            linear::zero(context, lowest, (kept - lowest) as usize)?;
            linear::zero(context, cursors, size_of::<[Counter; 2]>())?;
            // initcheck would report the heap's own copies and checks of bytes that no kernel has written.
            if self.memory.pool().is_sanitized() {
                linear::zero(
                    context,
                    region.page_address(first),
                    (region.pages as usize - first) * PAGE_BYTES,
                )?;
            }
            // A partial last group gains pages, and so perhaps runs that it was known to lack.
            if !first.is_multiple_of(GROUP_PAGES) {
                linear::zero(context, region.lacks_run_address(first / GROUP_PAGES), RUN_LENGTHS.len() * 8)?;
            }
        }
        for (words, mask) in word_masks(first..region.pages as usize) {
            // A later word lies in a lower group.
            let address = region.free_word_address(words.end - 1);
            // SAFETY: as above, and each group has one of these words.
            unsafe {
                let mut old = 0u64;
                linear::download(context, address, (&raw mut old).cast(), size_of::<u64>())?;
                linear::fill_words(context, address, size_of::<Group>(), words.len(), old | mask)?;
            }
        }
        Ok(())
    }

    /// Makes the first pages of a newly formatted growing heap its hints.
    pub(super) fn format_hints(&self) -> Result<()> {
        let (context, region, pages) = (self.memory.context(), self.region, self.region.hint_pages());
        // SAFETY: all of it is the heap's first group or its metadata, which the caller has waited for.
        unsafe {
            linear::zero(context, region.base, pages * PAGE_BYTES)?;
            linear::upload(context, &(u64::MAX << pages).to_ne_bytes(), region.free_word_address(0))?;
            linear::upload(context, &State::withheld(pages).0.to_ne_bytes(), region.record_address(0))
        }
    }

    /// Takes groups of a growing heap that have no live block out of use, with any slabs that were kept there. Hints and
    /// summaries may still lead to them, as they may to any slab that has closed.
    pub(super) fn withhold(&self, groups: Range<usize>) -> Result<()> {
        let (context, region, stride) = (self.memory.context(), self.region, size_of::<Group>());
        // A later group lies lower.
        let (lowest, count) = (region.group_address(groups.end - 1), groups.len());
        let [sets, pages] = [offset_of!(Group, sets), offset_of!(Group, pages)].map(|it| lowest + it as u64);
        // SAFETY: all of it is the metadata of those groups or their part of the index, which the caller has waited for.
        unsafe {
            // A group's other words belong to the sets' higher levels, and so to other groups.
            linear::zero_rows(context, sets, stride, count, size_of::<[u64; SETS]>())?;
            linear::zero_rows(context, pages, stride, count, size_of::<[Page; GROUP_PAGES]>())?;
            linear::fill_words(context, pages, stride, count, State::withheld(GROUP_PAGES).0)?;
            for (words, mask) in word_masks(groups) {
                for address in words.map(|word| region.lacks_run_address(64 * word)) {
                    let mut ranks = [0u64; RUN_LENGTHS.len()];
                    linear::download(context, address, ranks.as_mut_ptr().cast(), size_of_val(&ranks))?;
                    linear::upload(
                        context,
                        bytemuck::bytes_of(&ranks.map(|lacking| lacking | mask)),
                        address,
                    )?;
                }
            }
        }
        Ok(())
    }
}

/// Exactly `bits` of a bitmap, as runs of words with the mask of each. Only whole words share a run.
fn word_masks(bits: Range<usize>) -> impl Iterator<Item = (Range<usize>, u64)> {
    let head_end = bits.start.next_multiple_of(64).min(bits.end);
    let tail_start = (bits.end / 64 * 64).max(head_end);
    let parts = [bits.start..head_end, head_end..tail_start, tail_start..bits.end];
    parts.into_iter().filter(|part| !part.is_empty()).map(|part| {
        let mask = u64::MAX >> (64 - part.len().min(64)) << (part.start % 64);
        (part.start / 64..part.end.div_ceil(64), mask)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formatting_sets_each_new_bit_once_and_no_other() {
        for bits in (0..200).flat_map(|start| (start..330).map(move |end| start..end)) {
            let mut set = Vec::new();
            for (words, mask) in word_masks(bits.clone()) {
                assert!(words.len() == 1 || mask == u64::MAX);
                set.extend((words.start * 64..words.end * 64).filter(|bit| mask >> (bit % 64) & 1 == 1));
            }
            assert!(set.into_iter().eq(bits.clone()), "{bits:?}");
        }
    }
}

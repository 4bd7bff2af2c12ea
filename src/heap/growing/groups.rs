//! The memory of a growing heap, which comes and goes in whole groups of pages.

use std::{mem, ops::Range};

use crate::{
    alloc::{
        memory::{Mappings, reserve_to_fit},
        pool::{Account, Charge},
    },
    error::{Error, Result},
    heap::{
        layout::{GROUP_BYTES, GROUP_PAGES, PAGE_BYTES, metadata_bytes},
        memory::LARGEST_HEAP,
    },
    sys::{
        driver::{Context, stream::StreamRef, vmm},
        os::GRANULE,
    },
};

/// Metadata is mapped for every group below [`len`](Self::len), and pages for all of them but the holes.
#[derive(Debug)]
pub(in crate::heap) struct Groups {
    context: Context,
    account: Account,
    mappings: Mappings,
    /// For all that is mapped.
    charge: Charge,
    granule: usize,
    /// The offset of the first page in `mappings`.
    base: usize,
    len: usize,
    /// As many as there are addresses for.
    most: usize,
}

impl Groups {
    /// None yet, but addresses for as many as `limit` and the card could come to need.
    pub(super) fn reserve(context: &Context, account: Account, limit: usize) -> Result<Self> {
        let granule = vmm::granularity(context)?.next_multiple_of(PAGE_BYTES);
        if !GROUP_BYTES.is_multiple_of(granule) {
            return Err(Error::Unsupported { operation: "a growing heap", feature: "mappings of 4 MiB" });
        }
        // A hole that is too short for a request takes addresses but no memory.
        let wanted = (2 * context.memory()?.1.min(limit)).min(LARGEST_HEAP).next_multiple_of(GRANULE);
        let below = |room: usize| metadata_bytes(room / PAGE_BYTES).next_multiple_of(granule);
        let reserve =
            |room: usize| Mappings::reserve(context, below(room) + room.next_multiple_of(granule), granule);
        let (mappings, room) = reserve_to_fit(GROUP_BYTES, wanted, reserve)?;
        let (charge, base, most) = (account.charge(0)?, below(room), room / GROUP_BYTES);
        Ok(Self { context: context.clone(), account, mappings, charge, granule, base, len: 0, most })
    }

    /// The address of the first page.
    pub(in crate::heap) fn base(&self) -> u64 {
        self.mappings.base() + self.base as u64
    }

    pub(in crate::heap) fn len(&self) -> usize {
        self.len
    }

    /// The bytes that count against the arena's limit.
    pub(in crate::heap) fn held(&self) -> usize {
        self.charge.bytes()
    }

    /// About how many more groups could be had.
    pub(super) fn obtainable(&self) -> Result<usize> {
        let mapped: usize = self.steps().iter().map(Range::len).sum();
        Ok((self.account.obtainable()? / GROUP_BYTES).min(self.most - mapped))
    }

    /// The groups of each mapping of pages, in order. A mapping goes only as a whole.
    pub(super) fn steps(&self) -> Vec<Range<usize>> {
        let group_at = |offset: usize| (offset - self.base) / GROUP_BYTES;
        let of_pages = self.mappings.parts().filter(|part| part.start >= self.base);
        of_pages.map(|part| group_at(part.start)..group_at(part.end)).collect()
    }

    pub(super) fn holes(&self) -> Vec<Range<usize>> {
        let mut reached = 0;
        let steps = self.steps().into_iter().chain(std::iter::once(self.len..self.len));
        let gaps = steps.map(|step| mem::replace(&mut reached, step.end)..step.start);
        gaps.filter(|gap| !gap.is_empty()).collect()
    }

    /// Maps runs of groups, in order, each of which lies in a hole or starts at the end. A failure changes nothing.
    pub(super) fn map(&mut self, runs: &[Range<usize>]) -> Result<()> {
        let len = runs.last().map_or(0, |run| run.end).max(self.len);
        let (mapped, needed) = (self.lowest_offset(), self.metadata_bytes(len));
        let metadata = needed.saturating_sub(self.base - mapped);
        // The arena's refusal says more than that of the addresses, so it comes first.
        let charge =
            self.account.charge(metadata + runs.iter().map(Range::len).sum::<usize>() * GROUP_BYTES)?;
        if len > self.most {
            let [requested, min, max] = [len, self.len, self.most].map(|groups| groups * GROUP_BYTES);
            return Err(Error::HeapSize { requested, min, max });
        }
        let parts: Vec<_> = runs.iter().map(|run| self.offsets(run)).collect();
        let metadata = Some(mapped - metadata..mapped).filter(|part| !part.is_empty());
        self.mappings.map_all(&Vec::from_iter(metadata.into_iter().chain(parts)))?;
        self.charge.merge(charge);
        self.len = len;
        Ok(())
    }

    /// Gives back all of a step but the runs of groups that `stay`. Those move to new memory at the same addresses,
    /// which is briefly taken outside the limit, since a heap is most in need of this at the limit. A failure changes nothing.
    ///
    /// # Safety
    /// No work uses the step.
    pub(super) unsafe fn thin(&mut self, step: &Range<usize>, stay: &[Range<usize>]) -> Result<()> {
        let whole = self.offsets(step);
        let mut copies = Vec::new();
        for run in stay.iter().map(|run| self.offsets(run)) {
            let stream = StreamRef::default_of(&self.context);
            let mut scratch = Mappings::reserve(&self.context, run.len(), self.granule)?;
            scratch.map(0..run.len())?;
            let from = self.mappings.base() + run.start as u64;
            // SAFETY: both ranges are mapped and ours, and the copy is waited for before the scratch is unmapped.
            let (copied, memory) = unsafe {
                let copied = stream.copy(scratch.base(), from, run.len()).and(stream.synchronize());
                (copied, scratch.unmap(0)?)
            };
            copied?;
            copies.extend(memory.map(|memory| (run.start, memory)));
        }
        // SAFETY: the caller's promise.
        unsafe { self.mappings.replace(whole.start, copies) }?;
        self.charge.refund(whole.len() - stay.iter().map(Range::len).sum::<usize>() * GROUP_BYTES);
        Ok(())
    }

    /// Gives back the groups from `len` on, which no step straddles, and the metadata that only they needed.
    ///
    /// # Safety
    /// No work uses them, and the heap's other metadata leads to none of them.
    pub(in crate::heap) unsafe fn truncate(&mut self, len: usize) -> Result<()> {
        let kept = self.base - self.metadata_bytes(len)..self.base + len * GROUP_BYTES;
        let is_spare = |part: &Range<usize>| part.end <= kept.start || part.start >= kept.end;
        self.len = len;
        let mut spare: Vec<_> = self.mappings.parts().filter(is_spare).collect();
        // From the outside inwards, so that the metadata stays in one piece wherever this fails.
        spare.sort_by_key(|part| std::cmp::Reverse(part.start.abs_diff(self.base)));
        for part in spare {
            // SAFETY: the caller's promise.
            unsafe { self.mappings.unmap(part.start) }?;
            self.charge.refund(part.len());
        }
        Ok(())
    }

    /// Gives everything back, and takes nothing again.
    ///
    /// # Safety
    /// No work uses the heap, or will.
    pub(in crate::heap) unsafe fn close(&mut self) -> Result<()> {
        self.most = 0;
        // SAFETY: the caller's promise.
        unsafe { self.truncate(0) }
    }

    fn offsets(&self, groups: &Range<usize>) -> Range<usize> {
        self.base + groups.start * GROUP_BYTES..self.base + groups.end * GROUP_BYTES
    }

    fn lowest_offset(&self) -> usize {
        self.mappings.extent().map_or(self.base, |all| all.start.min(self.base))
    }

    fn metadata_bytes(&self, groups: usize) -> usize {
        if groups == 0 { 0 } else { metadata_bytes(groups * GROUP_PAGES).next_multiple_of(self.granule) }
    }
}

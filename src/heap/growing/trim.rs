//! Giving a growing heap's free memory back.

use std::{mem::offset_of, ops::Range};

use super::{Locked, supplier::HeapSupplier};
use crate::{
    error::{Error, Result},
    heap::{
        KernelHeap,
        layout::{Control, GROUP_PAGES},
    },
    sys::driver::{doorbell::Doorbell, linear, module::EmbeddedPtx, stream::StreamRef},
};

impl KernelHeap {
    /// Gives a [growing](Self::growing) heap's free memory back to its arena, and says how many bytes that was. Live
    /// blocks keep their addresses and contents, and kernels take memory again as they need it. A heap from
    /// [`new`](Self::new) gives none, nor does one with live blocks in debug mode under compute-sanitizer.
    ///
    /// An empty heap returns to its first size. Any other keeps its metadata, and each aligned 4 MiB that has a live
    /// block. Those are copied to other memory behind the same addresses, so no kernel or copy may touch a block during
    /// this call. What stays of one step of growth is briefly held twice, which the limit does not count.
    ///
    /// ```no_run
    /// # use cuda_allocator::{KernelHeap, Result};
    /// # fn run(mut heap: KernelHeap) -> Result<()> {
    /// let released = heap.trim()?;
    /// println!("{released} bytes went back, of a peak of {}", heap.stats()?.peak);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`stats`](Self::stats). The heap then has all its blocks, unless the driver has refused to map
    /// both the copies and the memory that it had just unmapped.
    pub fn trim(&mut self) -> Result<usize> {
        let Some(doorbell) = self.memory.doorbell() else { return Ok(0) };
        self.empty_quarantine()?;
        let before = self.size();
        self.change(doorbell, |supplier| self.trim_locked(doorbell, supplier))?;
        Ok(before.saturating_sub(self.size()))
    }

    /// Waits for the context, and frees the blocks that the checked mode has kept, which would hold their groups.
    fn empty_quarantine(&self) -> Result<()> {
        const THREADS: u32 = 64;
        static PTX: EmbeddedPtx =
            EmbeddedPtx::new(concat!(include_str!("../../../ptx/quarantine.ptx"), "\0"));
        let checks = self.inspect_control()?.checks;
        if checks.quarantined == 0 {
            return Ok(());
        }
        let (inspector, stream) = (self.inspect()?, StreamRef::default_of(self.memory.context()));
        // The kernel checks only the start of a long block's poison.
        inspector.audit(&checks)?;
        let (pages, [base, size, rest]) =
            (inspector.region().pages, bytemuck::cast::<_, [u64; 3]>(self.region));
        let kernel = PTX.load(self.memory.context())?.kernel(c"empty_quarantine")?;
        // SAFETY: those are the kernel's parameters, and it makes only calls that any checked kernel may.
        unsafe { kernel.launch(stream, pages.div_ceil(THREADS), THREADS, [base, size, rest, pages.into()]) }?;
        stream.synchronize()
    }

    fn trim_locked(&self, doorbell: &Doorbell<HeapSupplier>, supplier: &mut Locked<'_>) -> Result<()> {
        let (context, region) = (self.memory.context(), self.region.with_groups(supplier.groups.len()));
        // SAFETY: the stream is of the heap's context, and the supplier has those groups.
        let mut census = unsafe { self.inspector(region, StreamRef::default_of(context)) }.census()?;
        // A slot that is still in quarantine must keep its memory.
        census.quarantined.clear();
        let mut is_used = vec![false; supplier.groups.len()];
        census.check(|span| {
            if span.live > 0 {
                is_used[span.page / GROUP_PAGES..(span.page + span.pages).div_ceil(GROUP_PAGES)].fill(true);
            }
        })?;

        if !is_used.contains(&true) {
            // SAFETY: no kernel is running, and the metadata is written anew below.
            let truncated = unsafe { supplier.groups.truncate(1) };
            self.format_growing(doorbell, supplier)?;
            let counters = offset_of!(Control, failures)..offset_of!(Control, opening);
            let address = region.control_address() + counters.start as u64;
            // SAFETY: it is the heap's own metadata, and the check has found that the other counters here are zero.
            return truncated.and(unsafe {
                linear::upload(context, &bytemuck::bytes_of(&census.control)[counters], address)
            });
        }
        if supplier.groups.is_mapped_ahead() {
            return Ok(());
        }
        // It holds the hints.
        is_used[0] = true;
        let mut steps = supplier.groups.steps();
        // Those that need the least memory for their copies go first, and make room for the others.
        steps.sort_by_cached_key(|step| runs(step, &is_used, true).iter().map(Range::len).sum::<usize>());
        for step in steps {
            let free = runs(&step, &is_used, false);
            if free.is_empty() {
                continue;
            }
            let copies = runs(&step, &is_used, true).iter().map(|run| supplier.groups.copy(run)).collect();
            let copies = match copies {
                Err(error) if Error::is_out_of_memory(&error) => continue,
                copies => copies?,
            };
            // In this order, a failure leaves no page in use that has no memory.
            free.into_iter().try_for_each(|run| self.withhold(run))?;
            // SAFETY: no kernel is running, and the caller's launches keep off the blocks meanwhile.
            unsafe { supplier.groups.thin(&step, copies) }?;
        }
        Ok(())
    }
}

/// The longest runs within `groups` whose flags are `wanted`.
fn runs(groups: &Range<usize>, flags: &[bool], wanted: bool) -> Vec<Range<usize>> {
    let mut start = groups.start;
    let run = |alike: &[bool]| {
        start += alike.len();
        (alike[0] == wanted).then_some(start - alike.len()..start)
    };
    flags[groups.clone()].chunk_by(|left, right| left == right).filter_map(run).collect()
}

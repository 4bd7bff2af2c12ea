//! Gives idle memory back to the source.

use super::{
    Pool,
    central::Central,
    sync::{MutexGuard, lock},
};
use crate::{
    error::{Error, Result},
    memory::Region,
    os,
};

impl Pool {
    /// Gives back everything that holds no live block, and says how many bytes that was.
    pub(crate) fn trim(&self) -> usize {
        let orphaned = self.release_orphans().unwrap_or(0);
        self.wait_for_all();
        let Ok(()) = self.central().map(|mut central| central.reclaim_caches()) else { return 0 };
        let releasing = lock(&self.releasing);
        let released = self.release_idle(&releasing, |_| Some(usize::MAX));
        if self.source.is_pageable() {
            self.discard_free_pages(&releasing);
        }
        orphaned + released
    }

    /// Gives idle regions back and repeats `attempt`, for as long as that can help.
    pub(super) fn release_for<T>(
        &self,
        bytes: usize,
        mut refusal: Error,
        attempt: impl Fn() -> Result<T>,
    ) -> Result<T> {
        // Held across the attempts, so that none fails for pages that a `trim` has in hand.
        let releasing = lock(&self.releasing);
        loop {
            let released =
                self.release_idle(&releasing, |central| self.worth_releasing(central, bytes, &refusal));
            match attempt() {
                Err(again) if released != 0 => refusal = again,
                outcome => return outcome,
            }
        }
    }

    /// How many idle bytes to give back for a refused request. None if even all would not do,
    /// because what was reserved should stay so.
    pub(super) fn worth_releasing(&self, central: &Central, bytes: usize, refusal: &Error) -> Option<usize> {
        let idle: usize = central.blocks.space.idle_regions().map(|(_, region)| region.len).sum();
        let missing = match *refusal {
            Error::NotEnoughMemory { requested, free, .. } => requested.saturating_sub(free),
            _ => bytes.saturating_sub(self.room(central)),
        };
        // With room under the limit, it is the system or the address range that is short.
        (missing <= idle).then_some(if missing == 0 { idle } else { missing })
    }

    /// # Safety
    /// As [`Source::release`](crate::memory::Source::release).
    pub(super) unsafe fn release(&self, region: &Region) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.source.release(region) }.inspect(|()| self.refund(region.len))
    }

    /// Gives back idle regions, the highest first, until they make up the bytes that `goal` names.
    /// Returns how many bytes went.
    pub(super) fn release_idle(
        &self,
        _releasing: &MutexGuard<'_, ()>,
        goal: impl FnOnce(&Central) -> Option<usize>,
    ) -> usize {
        let mut central = lock(&self.central);
        let Some(goal) = goal(&central) else { return 0 };
        let mut idle: Vec<_> = central.blocks.space.idle_regions().collect();
        let (mut leaving, mut bytes) = (Vec::new(), 0);
        while let Some((pages, region)) = idle.pop().filter(|_| bytes < goal) {
            central.blocks.space.withdraw(pages.start, region);
            leaving.push((pages.start, region));
            bytes += region.len;
        }
        drop(central);
        for (first_page, region) in leaving {
            // SAFETY: it had no live, cached or waiting block, and is withdrawn, so it gets none.
            let released = self.or_record(unsafe { self.release(&region) });
            let mut central = lock(&self.central);
            if released.is_some() {
                central.blocks.space.remove(first_page);
                central.reserved -= region.len;
            } else {
                central.blocks.space.insert(first_page, region);
                bytes -= region.len;
            }
        }
        bytes
    }

    /// Gives back the RAM behind free pages. They are taken meanwhile, so the lock need not be held.
    fn discard_free_pages(&self, _releasing: &MutexGuard<'_, ()>) {
        let runs: Vec<_> = lock(&self.central).blocks.space.pages.free_runs().collect();
        for pages in runs {
            let mut central = lock(&self.central);
            if central.blocks.space.pages.claim(pages.clone()) {
                let addresses = central.blocks.addresses(pages.clone());
                drop(central);
                // SAFETY: the source is pageable, and these pages are ours and hold no block.
                unsafe { os::discard(addresses.start, addresses.len()) };
                lock(&self.central).blocks.space.pages.free(pages);
            }
        }
    }
}

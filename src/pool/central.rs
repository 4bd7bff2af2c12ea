//! Everything under the pool's lock. Nothing here calls the driver.

use std::sync::Arc;

use super::{
    blocks::Blocks,
    cache::{Cache, Caches},
    waiting::Waiting,
};
use crate::error::Error;

pub(super) struct Central {
    pub(super) blocks: Blocks,
    pub(super) caches: Caches,
    pub(super) waiting: Waiting,
    /// Bytes allocated less bytes freed, wrapping, of those that no cache has counted.
    in_use: usize,
    /// The regions' bytes, and `charged`. Never above the limit.
    pub(super) reserved: usize,
    pub(super) charged: usize,
    pub(super) driver_allocations: usize,
    pub(super) last_error: Option<Error>,
}

impl Central {
    pub(super) fn new(blocks: Blocks, caches: Caches) -> Self {
        Self {
            blocks,
            caches,
            waiting: Waiting::default(),
            in_use: 0,
            reserved: 0,
            charged: 0,
            driver_allocations: 0,
            last_error: None,
        }
    }

    pub(super) fn count(&mut self, allocated: usize, freed: usize) {
        self.in_use = self.in_use.wrapping_add(allocated).wrapping_sub(freed);
    }

    pub(super) fn uncharge(&mut self, bytes: usize) {
        self.reserved -= bytes;
        self.charged -= bytes;
    }

    pub(super) fn in_use(&self) -> usize {
        // While threads run, the sum may catch a free and miss its allocation, or the reverse.
        let sum = self.in_use.wrapping_add(self.caches.in_use()) as isize;
        usize::try_from(sum).unwrap_or(0).min(self.blocks.handed_out)
    }

    /// Takes back every cached block.
    pub(super) fn reclaim_caches(&mut self) {
        self.caches.visit(|bins| bins.drain(|address| self.blocks.give(address)));
        self.blocks.unpark();
    }

    /// Takes back the cache of a thread that is done with it.
    ///
    /// # Safety
    /// As [`Caches::own`].
    pub(super) unsafe fn retire(&mut self, cache: &Arc<Cache>) {
        // SAFETY: the caller's promise.
        unsafe { self.caches.own(cache, |bins| bins.drain(|address| self.blocks.give(address))) };
        let in_use = self.caches.remove(cache);
        self.count(in_use, 0);
    }
}

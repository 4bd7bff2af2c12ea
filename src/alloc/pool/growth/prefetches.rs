//! Queued work on whole regions, such as a prefetch, which holds no block to keep them.

use std::{
    ops::Range,
    sync::{Arc, Mutex, MutexGuard},
};

use super::Growth;
use crate::{
    error::Result,
    sys::{
        driver::stream::{Event, StreamRef},
        lock,
    },
};

/// The ends of the prefetches that have not been seen to pass.
///
/// A prefetch holds the lock from its look at the regions until its end is listed, and a region is withdrawn before its
/// release takes the lock. So either the prefetch does not see the region, or the release waits for the prefetch.
#[derive(Default)]
pub(super) struct Prefetches(Mutex<Vec<Arc<Event>>>);

impl Prefetches {
    fn ends(&self) -> MutexGuard<'_, Vec<Arc<Event>>> {
        lock(&self.0)
    }

    /// Blocks until the prefetches so far are over, with no lock held meanwhile.
    pub(super) fn wait(&self) -> Result<()> {
        let ends = self.ends().clone();
        ends.iter().try_for_each(|end| end.get().synchronize())?;
        self.ends().retain(|end| !ends.iter().any(|passed| Arc::ptr_eq(end, passed)));
        Ok(())
    }
}

impl Growth {
    pub(in crate::alloc::pool) fn prefetch_occupied(
        &self,
        stream: StreamRef<'_>,
        queue: impl FnMut(Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let mut ends = self.prefetches.ends();
        ends.retain(|end| end.get().has_passed() != Ok(true));
        let stretches = self.caches.central().occupied_stretches();
        let queued = stretches.into_iter().try_for_each(queue);
        // A failure may have left some of the work queued.
        ends.push(Arc::new(stream.mark().inspect_err(|_| _ = stream.synchronize())?));
        queued
    }
}

//! Gives the memory of a dropped buffer back to its pool, behind its last use and its last graph.

use std::{
    mem,
    sync::{Arc, Mutex, PoisonError},
};

use super::{
    collection::Extent,
    graph::Spares,
    order::{Mark, Marks, Timeline},
    storage::Storage,
};
use crate::alloc::{
    SharedPool,
    pool::{Bundle, Fence},
};

pub(super) enum Allocation {
    Block(Extent),
    Blocks(Bundle),
    Storage(Box<dyn Storage>),
}

impl Allocation {
    /// It makes no driver call.
    ///
    /// # Safety
    /// The memory is the pool's or charged to it, and has no use but those of the timelines.
    pub(super) unsafe fn free_after(
        self,
        pool: &Arc<SharedPool>,
        mut timelines: impl ExactSizeIterator<Item = Timeline>,
    ) {
        if timelines.len() > 1 {
            let gathering =
                Arc::new(Gathering { allocation: Some(self), pool: pool.clone(), marks: Mutex::default() });
            for timeline in timelines {
                let gathering = gathering.clone();
                timeline.end(move |mark| {
                    gathering.marks.lock().unwrap_or_else(PoisonError::into_inner).push(mark)
                });
            }
        } else if let Some(timeline) = timelines.next() {
            if let Self::Block(Extent { base, layout, .. }) = self {
                // SAFETY: the caller's promise, and the timeline knows of no use outside the capture.
                let give =
                    |capture: &_| unsafe { Spares::give(capture, pool, base, layout, timeline.home()) };
                if timeline.leave_capture(give).is_some() {
                    return;
                }
            }
            if let Some(mark) = timeline.end_of_lone_home() {
                // SAFETY: the caller's promise.
                return unsafe { self.free(pool, mark) };
            }
            let pool = pool.clone();
            // SAFETY: the caller's promise.
            timeline.end(move |mark| unsafe { self.free(&pool, mark) });
        }
    }

    /// # Safety
    /// Only work before the fence uses the memory.
    unsafe fn free(self, pool: &SharedPool, fence: Arc<dyn Fence>) {
        match self {
            // SAFETY: the caller's promise.
            Self::Block(extent) => unsafe { pool.deallocate_after(extent.base, extent.layout, fence) },
            // SAFETY: the caller's promise.
            Self::Blocks(bundle) => unsafe { pool.deallocate_bundle_after(bundle, fence) },
            Self::Storage(storage) => {
                if storage.may_own_a_pool() {
                    storage.let_go_after(fence.clone());
                }
                let refund = storage.charged();
                pool.drop_after(storage, refund, fence);
            }
        }
    }
}

/// Frees an array that was on several streams, once each has given its mark.
struct Gathering {
    allocation: Option<Allocation>,
    pool: Arc<SharedPool>,
    marks: Mutex<Vec<Arc<Mark>>>,
}

impl Drop for Gathering {
    fn drop(&mut self) {
        let marks = mem::take(self.marks.get_mut().unwrap_or_else(PoisonError::into_inner));
        if let Some(allocation) = self.allocation.take() {
            // SAFETY: each timeline has let go of its share, and gave its mark first. Only in the child of a `fork`
            // does one not, and the pool frees nothing there.
            unsafe { allocation.free(&self.pool, Arc::new(Marks(marks))) };
        }
    }
}

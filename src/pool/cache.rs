//! A thread's cache of free blocks, which other threads can reclaim.
//!
//! The owner and a reclaimer exclude each other as in Dekker's algorithm: each raises its own flag,
//! fences, and reads the other's. The owner does that for every block, so its fence is only for the
//! compiler. The reclaimer makes up for it by having the system fence every thread. Where the system
//! cannot, the owner pays for a real fence.

use std::sync::{Arc, atomic::compiler_fence};

use super::{
    bins::Bins,
    sync::{
        UnsafeCell,
        atomic::{
            AtomicBool, AtomicU8, AtomicUsize,
            Ordering::{Acquire, Relaxed, Release, SeqCst},
            fence,
        },
        yield_now,
    },
};
use crate::os;

/// The owner may enter.
const OPEN: u8 = 0;
/// The owner may enter after a fence of its own.
const FENCED: u8 = 1;
/// A reclaimer is at work.
const CLOSED: u8 = 2;

/// Aligned so that no two threads' caches share a cache line, or a prefetched pair of them.
#[repr(C, align(128))]
pub(super) struct Cache {
    /// Written by the owner.
    inside: AtomicBool,
    /// Written by reclaimers.
    gate: AtomicU8,
    /// Bytes that the owner has allocated, less those it has freed, wrapping.
    in_use: AtomicUsize,
    bins: UnsafeCell<Bins>,
}

// SAFETY: the bins are reached only through `enter`, `Caches::own` and `Caches::visit`, which
// exclude each other.
unsafe impl Sync for Cache {}

impl Cache {
    /// Runs `action` on the bins, unless a reclaimer has them. `action` must not block.
    ///
    /// # Safety
    /// This thread is the owner, and is not using the bins already.
    #[inline(always)]
    pub(super) unsafe fn enter<R>(&self, action: impl FnOnce(&mut Bins) -> Option<R>) -> Option<R> {
        self.inside.store(true, Release);
        compiler_fence(SeqCst);
        let admitted = self.gate.load(Acquire) == OPEN || self.admits_after_fence();
        // SAFETY: a reclaimer closes the gate, fences and then reads `inside`. We have found the
        // gate open, so it will find us inside, and wait.
        let result = if admitted { self.bins.with_mut(|bins| action(unsafe { &mut *bins })) } else { None };
        self.inside.store(false, Release);
        result
    }

    #[inline(always)]
    fn admits_after_fence(&self) -> bool {
        fence(SeqCst);
        self.gate.load(Acquire) == FENCED
    }

    /// Only the owner calls this, so it needs no atomic addition.
    #[inline(always)]
    pub(super) fn count(&self, allocated: usize, freed: usize) {
        self.in_use.store(self.in_use.load(Relaxed).wrapping_add(allocated).wrapping_sub(freed), Relaxed);
    }
}

/// All of a pool's caches. It lies under the pool's lock, so there is one reclaimer at a time.
pub(super) struct Caches {
    all: Vec<Arc<Cache>>,
    /// [`OPEN`] or [`FENCED`].
    resting_gate: u8,
    limit: usize,
}

impl Caches {
    /// With `system_fence`, reclaimers have the system fence the owners.
    pub(super) fn new(limit: usize, system_fence: bool) -> Self {
        Self { all: Vec::new(), resting_gate: if system_fence { OPEN } else { FENCED }, limit }
    }

    /// A new cache, whose owner is the calling thread.
    pub(super) fn add(&mut self) -> Arc<Cache> {
        let cache = Arc::new(Cache {
            inside: AtomicBool::new(false),
            gate: AtomicU8::new(self.resting_gate),
            in_use: AtomicUsize::new(0),
            bins: UnsafeCell::new(Bins::new(self.limit, 1)),
        });
        self.all.push(cache.clone());
        cache
    }

    /// Forgets a cache, and gives its count of bytes in use.
    pub(super) fn remove(&mut self, cache: &Arc<Cache>) -> usize {
        self.all.retain(|other| !Arc::ptr_eq(other, cache));
        cache.in_use.load(Relaxed)
    }

    /// The sum of the caches' counts, wrapping.
    pub(super) fn in_use(&self) -> usize {
        self.all.iter().fold(0, |sum, cache| sum.wrapping_add(cache.in_use.load(Relaxed)))
    }

    /// Runs `action` on the calling thread's bins.
    ///
    /// # Safety
    /// `cache` is one of these, and this thread is its owner and is not inside it.
    pub(super) unsafe fn own<R>(&mut self, cache: &Cache, action: impl FnOnce(&mut Bins) -> R) -> R {
        // SAFETY: the owner is here, and `&mut self` keeps reclaimers out.
        cache.bins.with_mut(|bins| action(unsafe { &mut *bins }))
    }

    /// Runs `action` on every thread's bins, whatever those threads are doing. It skips them all if
    /// the system has stopped fencing, as it may when a process sandboxes itself after starting.
    pub(super) fn visit(&mut self, mut action: impl FnMut(&mut Bins)) {
        self.all.iter().for_each(|cache| cache.gate.store(CLOSED, Relaxed));
        fence(SeqCst);
        let fenced = self.resting_gate == FENCED || os::fence_all_threads();
        for cache in &self.all {
            if fenced {
                while cache.inside.load(Acquire) {
                    yield_now();
                }
                // SAFETY: the owner is outside. It will find the gate closed, and `own` needs `self`.
                cache.bins.with_mut(|bins| action(unsafe { &mut *bins }));
            }
            cache.gate.store(self.resting_gate, Release);
        }
    }
}

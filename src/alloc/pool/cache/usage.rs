//! Counts the bytes in use, and their peak, without a shared counter on the fast path.
//!
//! Each thread keeps its own tally, and adds it to the pool's total whenever it has drifted beyond a tolerance.

use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

/// The tolerance of a thread that uses only small blocks.
const MIN_TOLERANCE: isize = 256 << 10;
/// The tolerance holds this many of the largest cached blocks that the thread has used.
const BLOCKS_TOLERATED: isize = 4;

/// Only whoever has sole use of the cache writes it, so it needs no atomic addition.
pub(in crate::alloc::pool) struct Tally {
    /// Bytes allocated less bytes freed, since they were last added to the total.
    drift: AtomicIsize,
    /// The most that `drift` has been since then.
    high: AtomicIsize,
    tolerance: AtomicIsize,
}

impl Tally {
    pub(super) fn new() -> Self {
        Self { drift: 0.into(), high: 0.into(), tolerance: MIN_TOLERANCE.into() }
    }

    /// Runs `allocate` and counts its `bytes`, unless they would go beyond the tolerance.
    #[inline(always)]
    pub(in crate::alloc::pool) fn allocating<T>(
        &self,
        bytes: usize,
        allocate: impl FnOnce() -> Option<T>,
    ) -> Option<T> {
        let drift = self.drift.load(Relaxed) + bytes as isize;
        let block = (drift <= self.tolerance.load(Relaxed)).then(allocate)??;
        self.drift.store(drift, Relaxed);
        self.high.store(self.high.load(Relaxed).max(drift), Relaxed);
        Some(block)
    }

    /// Runs `free` and counts its `bytes`, unless they would go beyond the tolerance.
    #[inline(always)]
    pub(in crate::alloc::pool) fn freeing(
        &self,
        bytes: usize,
        free: impl FnOnce() -> Option<()>,
    ) -> Option<()> {
        let drift = self.drift.load(Relaxed) - bytes as isize;
        (drift + self.tolerance.load(Relaxed) >= 0).then(free)??;
        self.drift.store(drift, Relaxed);
        Some(())
    }

    /// Lets the thread take and free a few blocks of this size without touching the total.
    pub(super) fn tolerate(&self, size: usize) {
        self.tolerance.store(self.tolerance.load(Relaxed).max(BLOCKS_TOLERATED * size as isize), Relaxed);
    }

    pub(super) fn reset_tolerance(&self) {
        self.tolerance.store(MIN_TOLERANCE, Relaxed);
    }
}

/// Aligned so that its writes do not disturb the readers of other fields.
#[derive(Default)]
#[repr(align(128))]
pub(in crate::alloc::pool) struct Usage {
    total: AtomicIsize,
    peak: AtomicIsize,
    /// The same since the last `trim`, for the pool's own use.
    recent_peak: AtomicIsize,
}

impl Usage {
    /// Counts a change in the bytes in use, through the thread's tally if that is at hand.
    #[inline]
    pub(in crate::alloc::pool) fn count(&self, tally: Option<&Tally>, change: isize) {
        let Some(tally) = tally else { return self.add(change, change) };
        let drift = tally.drift.load(Relaxed) + change;
        tally.drift.store(drift, Relaxed);
        tally.high.store(tally.high.load(Relaxed).max(drift), Relaxed);
        if drift.abs() > tally.tolerance.load(Relaxed) {
            self.settle(tally);
        }
    }

    pub(super) fn recent_peak(&self) -> usize {
        self.recent_peak.load(Relaxed) as usize
    }

    pub(in crate::alloc::pool) fn forget_recent_peak(&self) {
        self.recent_peak.store(0, Relaxed);
    }

    /// Adds a tally to the total. The caller has sole use of its cache.
    pub(super) fn settle(&self, tally: &Tally) {
        let (drift, high) = (tally.drift.load(Relaxed), tally.high.load(Relaxed));
        tally.drift.store(0, Relaxed);
        tally.high.store(0, Relaxed);
        self.add(drift, high);
    }

    /// The bytes in use, and their peak. While threads run, the sum may catch a free and miss its allocation.
    pub(super) fn read<'a>(&self, tallies: impl Iterator<Item = &'a Tally>) -> (usize, usize) {
        let total = self.total.load(Relaxed);
        let (drift, high) = tallies.fold((0, 0), |(drift, high), it| {
            (drift + it.drift.load(Relaxed), it.high.load(Relaxed).max(high))
        });
        ((total + drift).max(0) as usize, raise(&self.peak, total + high.max(drift)) as usize)
    }

    /// Every tally has been settled.
    pub(super) fn reset_peak(&self) {
        self.peak.store(self.total.load(Relaxed).max(0), Relaxed);
    }

    fn add(&self, change: isize, high: isize) {
        let level = self.total.fetch_add(change, Relaxed) + high;
        raise(&self.peak, level);
        raise(&self.recent_peak, level);
    }
}

/// It writes only when it must, which in a steady loop is never.
fn raise(peak: &AtomicIsize, level: isize) -> isize {
    let before = peak.load(Relaxed);
    if level > before { peak.fetch_max(level, Relaxed).max(level) } else { before }
}

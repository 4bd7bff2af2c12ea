//! What the clones of an allocator share: a pool, and what its handoffs need beside it.

use std::{any::Any, fmt, mem, ops::Deref, sync::OnceLock};

use super::Prefetch;
use crate::{
    memory::StaleWindows,
    pool::{Pool, Stats},
};

/// Buffers that serve a pool's transfers, outside its limit. They must not own the pool.
pub(crate) trait Staging: Any + Send + Sync {
    fn bytes(&self) -> usize;

    /// Drops those that are idle.
    fn release(&self);
}

/// It is `pub` only to appear in a sealed trait.
pub struct SharedPool {
    pool: Pool,
    prefetch: Prefetch,
    staging: OnceLock<Box<dyn Staging>>,
    stale_windows: StaleWindows,
}

impl SharedPool {
    pub(super) fn new(pool: Pool, prefetch: Prefetch) -> Self {
        Self { pool, prefetch, staging: OnceLock::new(), stale_windows: StaleWindows::default() }
    }

    pub(crate) fn prefetch(&self) -> Prefetch {
        self.prefetch
    }

    /// The staging buffers, made on first use. There is only one type of them.
    pub(crate) fn staging<S: Staging + Default>(&self) -> &S {
        let staging: &dyn Any = &**self.staging.get_or_init(|| Box::new(S::default()));
        staging.downcast_ref().expect("a pool has one type of staging")
    }

    /// The pool's figures, with the staging's.
    pub(crate) fn stats(&self) -> Stats {
        Stats { staging: self.own_staging().map_or(0, Staging::bytes), ..self.pool.stats() }
    }

    /// `None` in the child of a `fork`, where their lock may be held for ever.
    pub(crate) fn stale_windows(&self) -> Option<&StaleWindows> {
        (!self.pool.is_inherited()).then_some(&self.stale_windows)
    }

    /// Trims the pool, and the staging and the stale windows too.
    pub(crate) fn trim(&self) -> usize {
        self.stale_windows().map(StaleWindows::discard_all);
        self.own_staging().map(Staging::release);
        self.pool.trim()
    }

    /// `None` in the child of a `fork`, where its lock may be held for ever.
    fn own_staging(&self) -> Option<&dyn Staging> {
        self.staging.get().filter(|_| !self.pool.is_inherited()).map(|staging| &**staging)
    }
}

impl Deref for SharedPool {
    type Target = Pool;

    #[inline(always)]
    fn deref(&self) -> &Pool {
        &self.pool
    }
}

impl Drop for SharedPool {
    fn drop(&mut self) {
        // The staging goes first, so that the pool's drop frees its buffers.
        let staging = self.staging.take();
        if self.pool.is_inherited() {
            // Dropping it would call the driver, which does not survive `fork`.
            mem::forget(staging);
        }
    }
}

impl fmt::Debug for SharedPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pool.fmt(f)
    }
}

#[cfg(all(test, not(pool_loom)))]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;
    use crate::{
        allocators::{ManagedAlloc, sealed::Sealed},
        device::Device,
    };

    #[derive(Default)]
    struct Buffers(AtomicUsize);

    impl Staging for Buffers {
        fn bytes(&self) -> usize {
            self.0.load(SeqCst)
        }

        fn release(&self) {
            self.0.store(0, SeqCst);
        }
    }

    #[test]
    fn staging_is_counted_apart_and_trimmed_with_the_pool() {
        let alloc = ManagedAlloc::builder(&Device::host()).prefetch(Prefetch::Never).build().unwrap();
        alloc.pool().staging::<Buffers>().0.store(1000, SeqCst);
        assert!(alloc.stats().to_string().ends_with("0 driver allocations; 1000 B of staging"));
        assert_eq!((alloc.trim(), alloc.stats().staging, alloc.pool().prefetch()), (0, 0, Prefetch::Never));
    }
}

//! The pool behind all three allocators.
//!
//! A request goes to the thread's cache, then to the slabs and the buddy under the pool's lock, and
//! only then to the source. Blocks are plain addresses here, and the pool never touches them except
//! to move one.

mod bins;
mod blocks;
mod cache;
mod central;
mod class;
mod deferred;
mod growth;
mod local;
mod orphans;
mod release;
mod report;
mod resize;
mod slab;
mod space;
mod sync;
#[cfg(any(test, fuzzing))]
pub(crate) mod testing;
mod waiting;

use std::{alloc::Layout, fmt, mem::ManuallyDrop, ptr::NonNull, sync::Arc};

use bins::Bins;
use blocks::Blocks;
use cache::{Cache, Caches};
use central::Central;
pub(crate) use class::PAGE;
use class::{Class, MAX_ALIGN, Shape};
pub(crate) use growth::Charge;
use local::PoolId;
pub use report::{MemoryRange, RangeState, Snapshot, Stats};
pub(crate) use space::MAX_SPAN;
use sync::{Mutex, MutexGuard, lock};

use crate::{
    budget::{Budget, Restraint},
    device::Device,
    error::{Error, Result},
    memory::{Backing, Source},
    os,
};

/// What a pool is made from.
pub(crate) struct Config {
    pub(crate) device: Device,
    pub(crate) source: Box<dyn Source>,
    pub(crate) limit: usize,
    /// The memory that the pool shares with others.
    pub(crate) budget: Option<Budget>,
    pub(crate) restraint: Restraint,
    /// Whether thread caches may rely on the system to fence them, if it can.
    pub(crate) system_fence: bool,
}

/// Memory from one source, shared out under a limit. It is `pub` only to appear in a sealed trait.
pub struct Pool {
    id: PoolId,
    /// The pool's lock. It is taken last, and never held across a driver call.
    central: Arc<Mutex<Central>>,
    /// Held while memory is added, so that two threads do not both grow the pool.
    growing: Mutex<()>,
    /// Held while memory is on its way out. That may wait for a kernel, so growth does not share it.
    /// It is taken before `growing`.
    releasing: Mutex<()>,
    /// Leaked in the child of a `fork`, and while a GPU may still use its memory.
    source: ManuallyDrop<Box<dyn Source>>,
    device: Device,
    limit: usize,
    budget: Option<Budget>,
    restraint: Restraint,
}

/// Regions lie at nonzero addresses whose provenance their source has exposed.
#[inline(always)]
fn pointer(address: usize) -> NonNull<u8> {
    debug_assert_ne!(address, 0);
    // SAFETY: every caller passes the address of a block, or an alignment.
    unsafe { NonNull::new_unchecked(std::ptr::with_exposed_provenance_mut(address)) }
}

impl Pool {
    pub(crate) fn new(config: Config) -> Self {
        let Config { device, source, limit, budget, restraint, system_fence } = config;
        let caches = Caches::new(limit, system_fence && os::can_fence_all_threads());
        Self {
            id: PoolId::new(),
            central: Arc::new(Mutex::new(Central::new(Blocks::new(source.span(), limit), caches))),
            growing: Mutex::new(()),
            releasing: Mutex::new(()),
            source: ManuallyDrop::new(source),
            device,
            limit,
            budget,
            restraint,
        }
    }

    /// An empty layout gets a dangling pointer, and holds nothing.
    #[inline(always)]
    pub(crate) fn allocate(&self, layout: Layout) -> Result<NonNull<u8>> {
        self.allocate_unrecorded(layout).inspect_err(|error| self.record(error.clone()))
    }

    /// [`Self::allocate`] for callers that leave the cause to [`Self::last_error`].
    #[inline(always)]
    pub(crate) fn try_allocate(&self, layout: Layout) -> Option<NonNull<u8>> {
        self.take_cached(layout).or_else(|| self.try_allocate_uncached(layout))
    }

    /// Never fails, never waits for a GPU and makes no driver call.
    ///
    /// # Safety
    /// `block` is a live block of this pool, `layout` is its layout, and nothing will use it again.
    #[inline(always)]
    pub(crate) unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        let address = block.addr().get();
        let cached = Class::of(layout).and_then(|class| {
            self.with_bins(|cache, bins| {
                bins.push(class, address).inspect(|()| cache.count(0, layout.size()))
            })
        });
        if cached.is_none() {
            self.deallocate_uncached(address, layout);
        }
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    pub(crate) fn backing(&self) -> Backing {
        self.source.backing()
    }

    /// Whether this is the child of a `fork`, and the pool the parent's.
    pub(crate) fn is_inherited(&self) -> bool {
        self.id.is_inherited()
    }

    pub(crate) fn device_address(&self, ptr: *const u8) -> Result<u64> {
        let address = ptr.addr();
        self.central()?.blocks.space.device_address(address).ok_or(Error::ForeignPointer { address })
    }

    /// The start and the rounded size of the live block that `ptr` points into.
    pub(crate) fn block_of(&self, ptr: *const u8) -> Result<(NonNull<u8>, usize)> {
        let address = ptr.addr();
        let block = self.central()?.blocks.around(address).ok_or(Error::ForeignPointer { address })?;
        Ok((pointer(block.start), block.len()))
    }

    pub(crate) fn last_error(&self) -> Option<Error> {
        self.central().map_or_else(Some, |central| central.last_error.clone())
    }

    #[cold]
    pub(crate) fn record(&self, error: Error) {
        if let Ok(mut central) = self.central() {
            central.last_error = Some(error);
        }
    }

    fn or_record<T>(&self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.record(error)).ok()
    }

    /// Takes the pool's lock, unless this is the child of a `fork`.
    fn central(&self) -> Result<MutexGuard<'_, Central>> {
        if self.id.is_inherited() { Err(Error::Forked) } else { Ok(lock(&self.central)) }
    }

    /// Refuses what no amount of reclaiming could serve.
    fn check(&self, layout: Layout) -> Result<()> {
        let span = self.source.span().unwrap_or(MAX_SPAN);
        if self.id.is_inherited() {
            Err(Error::Forked)
        } else if layout.align() > MAX_ALIGN {
            Err(Error::AlignmentTooLarge { requested: layout.align(), max: MAX_ALIGN })
        } else if layout.size() > self.limit {
            Err(self.limit_reached(&lock(&self.central), layout.size()))
        } else if layout.size() > span {
            Err(Error::NotEnoughMemory {
                requested: layout.size(),
                free: span,
                memory: "a pool's address range",
            })
        } else {
            Ok(())
        }
    }

    /// The fast path: no lock, and no atomic read-modify-write.
    #[inline(always)]
    fn with_bins<R>(&self, action: impl FnOnce(&Cache, &mut Bins) -> Option<R>) -> Option<R> {
        // SAFETY: it is this thread's own cache, and the actions only push, pop and count.
        unsafe { local::with_recent(self.id, |cache| cache.enter(|bins| action(cache, bins))) }
    }

    #[inline(always)]
    fn take_cached(&self, layout: Layout) -> Option<NonNull<u8>> {
        let class = Class::of(layout)?;
        self.with_bins(|cache, bins| {
            bins.pop(class, layout.align()).inspect(|_| cache.count(layout.size(), 0))
        })
        .map(pointer)
    }

    #[inline(always)]
    fn allocate_unrecorded(&self, layout: Layout) -> Result<NonNull<u8>> {
        self.take_cached(layout).map_or_else(|| self.allocate_uncached(layout), Ok)
    }

    #[cold]
    fn try_allocate_uncached(&self, layout: Layout) -> Option<NonNull<u8>> {
        never_unwinding(|| self.or_record(self.allocate_uncached(layout)))
    }

    #[cold]
    fn allocate_uncached(&self, layout: Layout) -> Result<NonNull<u8>> {
        if layout.size() == 0 {
            return Ok(pointer(layout.align()));
        }
        self.check(layout)?;
        let shape = Shape::of(layout);
        let cache = shape.class.and_then(|_| local::cache(self.id, &self.central));
        // The cache may only have been out of reach.
        if let Some(block) = self.take_cached(layout) {
            return Ok(block);
        }
        let mut central = lock(&self.central);
        if central.waiting.bytes() != 0 {
            drop(central);
            self.collect();
            central = lock(&self.central);
        }
        let address = match central.blocks.take(shape) {
            Some(address) => address,
            None => {
                drop(central);
                let address = self.take_with_growth(layout)?;
                central = lock(&self.central);
                address
            }
        };
        central.count(layout.size(), 0);
        if let (Some(cache), Some(class)) = (&cache, shape.slab_class()) {
            let Central { caches, blocks, .. } = &mut *central;
            // SAFETY: it is this thread's cache for this pool.
            unsafe { caches.own(cache, |bins| bins.refill(class, || blocks.take_spare(class))) };
        }
        Ok(pointer(address))
    }

    #[cold]
    fn deallocate_uncached(&self, address: usize, layout: Layout) {
        if layout.size() == 0 || self.id.is_inherited() {
            return;
        }
        never_unwinding(|| {
            let cached =
                Class::of(layout).and_then(|class| Some((class, local::cache(self.id, &self.central)?)));
            let central = &mut *lock(&self.central);
            central.count(0, layout.size());
            let Central { caches, blocks, .. } = central;
            let kept = cached.and_then(|(class, cache)| {
                let keep = |bins: &mut Bins| {
                    bins.push(class, address).or_else(|| {
                        bins.shed(class, |address| blocks.park(class, address));
                        bins.push(class, address)
                    })
                };
                // SAFETY: it is this thread's cache for this pool.
                unsafe { caches.own(&cache, keep) }
            });
            if kept.is_none() {
                blocks.give(address);
            }
        });
    }
}

/// Aborts if `action` panics. Only a bug could make it, but `Allocator` forbids unwinding.
pub(crate) fn never_unwinding<T>(action: impl FnOnce() -> T) -> T {
    struct Abort;
    impl Drop for Abort {
        fn drop(&mut self) {
            std::process::abort();
        }
    }
    let abort = Abort;
    let result = action();
    std::mem::forget(abort);
    result
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.id.is_inherited() {
            // Dropping any of these could call the driver, which does not survive `fork`.
            std::mem::forget((self.central.clone(), self.device.clone()));
            return;
        }
        self.release_orphans();
        self.wait_for_all();
        let mut central = lock(&self.central);
        if central.waiting.bytes() != 0 {
            // A GPU may still use these blocks, so their regions must outlive the pool.
            central.reclaim_caches();
            let _fences = central.waiting.abandon();
            drop(central);
            self.release_idle(&lock(&self.releasing), |_| Some(usize::MAX));
            return;
        }
        let regions: Vec<_> = central.blocks.space.regions().collect();
        drop(central);
        for (_, region) in regions {
            // SAFETY: blocks are valid only while a handle lives, and no fence is outstanding.
            // A failure means that the context is lost, and its memory with it.
            let _ = unsafe { self.release(&region) };
        }
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.source) };
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("backing", &self.backing())
            .field("limit", &self.limit)
            .finish_non_exhaustive()
    }
}

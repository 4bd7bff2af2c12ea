//! The three public allocators.

mod builder;
#[cfg(test)]
mod fallbacks;
mod shared_pool;
mod traits;

use std::{alloc::Layout, sync::Arc};

use allocator_api2::{alloc::Allocator, vec::Vec};
pub use builder::{Builder, Prefetch};
use bytemuck::Zeroable;
pub(crate) use shared_pool::{SharedPool, Staging};

use crate::{
    budget::{Budget, Ram},
    device::Device,
    error::{Error, Result},
    memory::Backing,
    pool::{Snapshot, Stats},
};

pub(crate) mod sealed {
    use super::{Arc, SharedPool};

    pub trait Sealed {
        /// The pool that the allocator is a handle to.
        #[doc(hidden)]
        fn pool(&self) -> &Arc<SharedPool>;
    }
}

/// [`PinnedAlloc`], [`ManagedAlloc`], [`DeviceArenaAlloc`], or a reference to one. Sealed.
pub trait CudaAlloc: Allocator + Clone + Send + Sync + sealed::Sealed {}

impl<A: CudaAlloc> CudaAlloc for &A {}

impl<A: CudaAlloc> sealed::Sealed for &A {
    fn pool(&self) -> &Arc<SharedPool> {
        A::pool(self)
    }
}

/// Defines an allocator, with the methods that all three have.
macro_rules! allocator {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        ///
        /// It is a handle: clones share one pool, which lasts until the last of them is dropped.
        /// Blocks of 256 bytes or more are aligned to 256 and all others to 16, whatever their
        /// layout asks, and any alignment up to 2 MiB is served.
        #[derive(Clone, Debug)]
        pub struct $name(Arc<SharedPool>);

        impl $name {
            /// An empty pool with the default limit: see [`Builder::limit`].
            ///
            /// # Errors
            /// As [`Builder::build`].
            pub fn new(device: &Device) -> Result<Self> {
                Self::builder(device).build()
            }

            /// Starts a pool with options.
            pub fn builder(device: &Device) -> Builder<Self> {
                Builder::new(device, builder::Kind::$name, Self)
            }

            /// The pool's figures now.
            pub fn stats(&self) -> Stats {
                self.0.stats()
            }

            /// A map of the pool's memory now. Other threads pause while it is made.
            pub fn snapshot(&self) -> Snapshot {
                self.0.snapshot()
            }

            /// Gives back all the memory that holds no live block, and returns how much `reserved`
            /// fell. It empties every thread's cache, and may wait for the GPU. What the driver will
            /// not take back stays in the pool, and [`last_error`](Self::last_error) says why. An arena
            /// also releases kernel heaps that were dropped during a capture, and for those it waits for
            /// the whole context.
            pub fn trim(&self) -> usize {
                self.0.trim()
            }

            /// The limit, less live blocks, waiting blocks and kernel heaps. It is an upper bound
            /// on what can still be allocated, of which only the reserved part is secured.
            pub fn available(&self) -> usize {
                self.0.available()
            }

            /// The kind of memory that the blocks are in.
            pub fn backing(&self) -> Backing {
                self.0.backing()
            }

            /// Where kernels see the byte that `ptr` points to. On the host device that is `ptr`.
            ///
            /// # Errors
            /// [`Error::ForeignPointer`] unless it points into this pool's memory, which the
            /// pointer of an empty collection does not. [`Error::Forked`] in the child of a `fork`.
            pub fn device_address<T: ?Sized>(&self, ptr: *const T) -> Result<u64> {
                self.0.device_address(ptr.cast())
            }

            /// The pool's latest failure on any thread, which `AllocError` has no room for.
            pub fn last_error(&self) -> Option<Error> {
                self.0.last_error()
            }

            /// A vector of `len` zeroed elements, at the speed of `memset`.
            ///
            /// # Errors
            /// [`Error::SizeOverflow`], and those of [`try_copy_slice`](Self::try_copy_slice).
            pub fn try_zeroed_vec<T: Zeroable>(&self, len: usize) -> Result<Vec<T, Self>> {
                let mut vec = try_with_capacity::<T, _>(self, len)?;
                // SAFETY: there is room for `len` elements, and zeroes are valid ones.
                unsafe {
                    vec.as_mut_ptr().write_bytes(0, len);
                    vec.set_len(len);
                }
                Ok(vec)
            }

            /// A vector with a copy of `values`, at the speed of `memcpy`.
            ///
            /// # Errors
            /// [`Error::LimitReached`] at the limit. [`Error::NotEnoughMemory`], [`Error::PinRefused`],
            /// [`Error::System`] or [`Error::Driver`] if the pool cannot grow.
            /// [`Error::AlignmentTooLarge`] above 2 MiB, and [`Error::Forked`] in the child of a `fork`.
            pub fn try_copy_slice<T: Copy>(&self, values: &[T]) -> Result<Vec<T, Self>> {
                let mut vec = try_with_capacity(self, values.len())?;
                // SAFETY: the new block has room for the values, and they are `Copy`.
                unsafe {
                    values.as_ptr().copy_to_nonoverlapping(vec.as_mut_ptr(), values.len());
                    vec.set_len(values.len());
                }
                Ok(vec)
            }
        }

        impl CudaAlloc for $name {}

        impl sealed::Sealed for $name {
            #[inline(always)]
            fn pool(&self) -> &Arc<SharedPool> {
                &self.0
            }
        }

        static_assertions::assert_impl_all!($name: Send, Sync, Unpin);
        static_assertions::assert_eq_size!($name, Option<$name>, usize);
    };
}

allocator! {
    /// Allocates page-locked RAM, which every GPU reads and writes over the bus.
    ///
    /// ```
    /// use cuda_allocator::{Device, PinnedAlloc};
    ///
    /// let pinned = PinnedAlloc::builder(&Device::auto()).limit(64 << 20).build()?;
    /// let scan = pinned.try_zeroed_vec::<f64>(1 << 20)?;
    /// assert_eq!(pinned.stats().in_use, 8 * scan.len());
    /// assert!(pinned.try_zeroed_vec::<f64>(1 << 23).is_err());
    /// # Ok::<(), cuda_allocator::Error>(())
    /// ```
    PinnedAlloc
}

allocator! {
    /// Allocates unified memory, which migrates between the CPU and the GPU.
    ///
    /// Where the CPU may not touch such memory while a kernel runs (Windows, WSL2, Jetson), it
    /// allocates pinned memory instead, and [`backing`](Self::backing) says so.
    ///
    /// ```
    /// use cuda_allocator::{Device, ManagedAlloc, collections::Box};
    ///
    /// let managed = ManagedAlloc::new(&Device::auto())?;
    /// let objects: Vec<_> = (0..10_000).map(|_| Box::new_in(0u8, &managed)).collect();
    /// assert_eq!(managed.stats().driver_allocations, 1);
    /// # Ok::<(), cuda_allocator::Error>(())
    /// ```
    ManagedAlloc
}

allocator! {
    /// Allocates plain device memory. The CPU sees each block through a window of ordinary memory,
    /// and a handoff copies between the two.
    ///
    /// ```
    /// use cuda_allocator::{Device, DeviceArenaAlloc, collections::Vec};
    ///
    /// let arena = DeviceArenaAlloc::builder(&Device::auto()).limit(8 << 30).build()?;
    /// let mut xs = Vec::new_in(&arena);
    /// xs.extend(0..1000u32);
    /// assert_eq!(arena.device_address(xs.as_ptr())? % 256, 0);
    /// # Ok::<(), cuda_allocator::Error>(())
    /// ```
    DeviceArenaAlloc
}

impl PinnedAlloc {
    /// How many more bytes all pinned pools together may take now: the RAM that is free for this
    /// process, less a margin. Only [`Builder::reserve`] secures them.
    pub fn pinnable() -> usize {
        Budget::ram(Ram::Pinned).headroom().unwrap_or(0)
    }
}

/// As `Vec::with_capacity_in`, but with the cause of a failure.
fn try_with_capacity<T, A: CudaAlloc>(alloc: &A, capacity: usize) -> Result<Vec<T, A>> {
    let overflow = Error::SizeOverflow { count: capacity, element_size: size_of::<T>() };
    let block = alloc.pool().allocate(Layout::array::<T>(capacity).map_err(|_| overflow)?)?;
    // SAFETY: the block is this allocator's, with the layout of `capacity` elements.
    Ok(unsafe { Vec::from_raw_parts_in(block.as_ptr().cast(), 0, capacity, alloc.clone()) })
}

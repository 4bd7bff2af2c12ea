//! The inherent methods that every allocator has.

use allocator_api2::vec::Vec;
use bytemuck::Zeroable;

use super::{
    DeviceArenaAlloc, ManagedAlloc, PinnedAlloc, global,
    memory::Backing,
    pool::{Snapshot, Stats},
    sealed::Sealed,
    vectors,
};
use crate::error::{Error, Result};

macro_rules! methods {
    ($($name:ty),*) => {$(
        impl $name {
            /// The pool's figures now.
            pub fn stats(&self) -> Stats {
                self.pool().stats()
            }

            /// Starts [`Stats::peak`] again from what is in use now. Other threads pause meanwhile.
            ///
            /// ```
            /// # use cuda_allocator::{Device, PinnedAlloc};
            /// let pinned = PinnedAlloc::new(&Device::auto())?;
            /// drop(pinned.try_zeroed_vec::<u8>(5000)?);
            /// pinned.reset_peak();
            /// drop(pinned.try_zeroed_vec::<u8>(300)?);
            /// assert_eq!(pinned.stats().peak, 300);
            /// # Ok::<(), cuda_allocator::Error>(())
            /// ```
            pub fn reset_peak(&self) {
                self.pool().reset_peak();
            }

            /// A map of the pool's memory now. Other threads pause while it is made.
            pub fn snapshot(&self) -> Snapshot {
                self.pool().snapshot()
            }

            /// Gives back all the memory that holds no live block, and returns how much `reserved`
            /// fell. It empties every thread's cache, and may wait for the GPU. What the driver will
            /// not take back stays in the pool, and [`last_error`](Self::last_error) says why. An arena
            /// also releases dropped kernel heaps whose last module or graph has gone, and for those it
            /// waits for the whole context.
            ///
            /// ```
            /// # let alloc = cuda_allocator::PinnedAlloc::new(&cuda_allocator::Device::auto())?;
            /// drop(alloc.try_zeroed_vec::<u8>(4 << 20)?);
            /// assert!(alloc.trim() >= 4 << 20);
            /// assert_eq!(alloc.stats().reserved, 0);
            /// # Ok::<(), cuda_allocator::Error>(())
            /// ```
            pub fn trim(&self) -> usize {
                self.pool().trim()
            }

            /// The limit, less live blocks, kernel heaps, and dropped buffers whose work is known to be
            /// unfinished. It is an upper bound on what can still be allocated, of which only the reserved
            /// part is secured.
            pub fn available(&self) -> usize {
                self.pool().available()
            }

            /// The kind of memory that the blocks are in.
            pub fn backing(&self) -> Backing {
                self.pool().backing()
            }

            /// Where kernels see the byte that `ptr` points to. On the host device that is `ptr`.
            ///
            /// # Errors
            /// [`Error::ForeignPointer`] unless it points into this pool's memory, which the
            /// pointer of an empty collection does not. [`Error::Forked`] in the child of a `fork`.
            pub fn device_address<T: ?Sized>(&self, ptr: *const T) -> Result<u64> {
                self.pool().device_address(ptr.cast())
            }

            /// The pool's latest failure on any thread, which `AllocError` has no room for.
            ///
            /// ```
            /// # let device = cuda_allocator::Device::auto();
            /// # let alloc = cuda_allocator::PinnedAlloc::builder(&device).limit(2 << 20).build()?;
            /// let mut bytes = cuda_allocator::collections::Vec::<u8, _>::new_in(&alloc);
            /// assert!(bytes.try_reserve(1 << 30).is_err());
            /// assert!(alloc.last_error().is_some_and(|cause| cause.is_out_of_memory()));
            /// # Ok::<(), cuda_allocator::Error>(())
            /// ```
            pub fn last_error(&self) -> Option<Error> {
                self.pool().last_error()
            }

            /// A vector of `len` zeroed elements, at the speed of `memset`.
            ///
            /// ```
            /// # let alloc = cuda_allocator::PinnedAlloc::new(&cuda_allocator::Device::auto())?;
            /// assert_eq!(alloc.try_zeroed_vec::<f32>(3)?, [0.0; 3]);
            /// # Ok::<(), cuda_allocator::Error>(())
            /// ```
            ///
            /// # Errors
            /// [`Error::SizeOverflow`], and those of [`try_copy_slice`](Self::try_copy_slice).
            pub fn try_zeroed_vec<T: Zeroable>(&self, len: usize) -> Result<Vec<T, Self>> {
                vectors::zeroed(self, len)
            }

            /// A vector with a copy of `values`, at the speed of `memcpy`.
            ///
            /// ```
            /// # let alloc = cuda_allocator::PinnedAlloc::new(&cuda_allocator::Device::auto())?;
            /// assert_eq!(alloc.try_copy_slice(&[1, 2, 3])?, [1, 2, 3]);
            /// # Ok::<(), cuda_allocator::Error>(())
            /// ```
            ///
            /// # Errors
            /// [`Error::LimitReached`] at the limit. [`Error::NotEnoughMemory`], [`Error::PinRefused`],
            /// [`Error::System`] or [`Error::Driver`] if the pool cannot grow.
            /// [`Error::AlignmentTooLarge`] above 2 MiB, and [`Error::Forked`] in the child of a `fork`.
            #[inline]
            pub fn try_copy_slice<T: Copy>(&self, values: &[T]) -> Result<Vec<T, Self>> {
                vectors::copied(self, values)
            }
        }
    )*};
}

methods!(PinnedAlloc, ManagedAlloc, DeviceArenaAlloc, global::Pinned, global::Managed, global::Arena);

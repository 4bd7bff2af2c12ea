//! `CudaAlloc`, and the methods that every allocator has.

use std::{io, path::Path};

use allocator_api2::{alloc::Allocator, vec::Vec};
use bytemuck::{AnyBitPattern, Zeroable};

use super::{
    DeviceArenaAlloc, ManagedAlloc, PinnedAlloc, ext, global,
    hasher::{DeviceHashMap, DeviceHashState, DeviceKey},
    memory::Backing,
    pool::{Snapshot, Stats},
    sealed::Sealed,
    vectors,
};
use crate::error::{Error, Result};

/// The trait provides these to generic code. Each allocator has them as its own too, so that they need no import.
macro_rules! methods {
    ($($visibility:ident)?) => {
        /// The pool's figures now.
        $($visibility)? fn stats(&self) -> Stats {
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
        $($visibility)? fn reset_peak(&self) {
            self.pool().reset_peak();
        }

        /// The pool's live blocks and a map of its memory, now. Other threads pause while it is made.
        $($visibility)? fn snapshot(&self) -> Snapshot {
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
        $($visibility)? fn trim(&self) -> usize {
            self.pool().trim()
        }

        /// The limit, less live blocks, kernel heaps, and dropped buffers whose work is known to be
        /// unfinished. It is an upper bound on what can still be allocated, of which only the reserved
        /// part is secured.
        $($visibility)? fn available(&self) -> usize {
            self.pool().available()
        }

        /// The kind of memory that the blocks are in.
        $($visibility)? fn backing(&self) -> Backing {
            self.pool().backing()
        }

        /// Where kernels see the byte that `ptr` points to. On the host device that is `ptr`.
        ///
        /// # Errors
        /// [`Error::ForeignPointer`] unless it points into this pool's memory, which the
        /// pointer of an empty collection does not. [`Error::Forked`] in the child of a `fork`.
        $($visibility)? fn device_address<T: ?Sized>(&self, ptr: *const T) -> Result<u64> {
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
        $($visibility)? fn last_error(&self) -> Option<Error> {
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
        $($visibility)? fn try_zeroed_vec<T: Zeroable>(&self, len: usize) -> Result<Vec<T, Self>> {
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
        $($visibility)? fn try_copy_slice<T: Copy>(&self, values: &[T]) -> Result<Vec<T, Self>> {
            vectors::copied(self, values)
        }

        /// An empty map in this allocator's memory, which kernels can look keys up in.
        $($visibility)? fn hash_map<K: DeviceKey, V: AnyBitPattern>(&self) -> DeviceHashMap<K, V, Self> {
            DeviceHashMap::with_hasher_in(DeviceHashState::default(), self.clone())
        }

        /// A vector with a whole file, as `std::fs::read` gives. It takes one block of the file's size.
        ///
        /// ```no_run
        /// let weights = cuda_allocator::global::Pinned.read_file("weights.bin")?;
        /// # Ok::<(), std::io::Error>(())
        /// ```
        ///
        /// # Errors
        /// Those of opening the file, and of [`read_to_end_in`](ext::ReadExt::read_to_end_in).
        $($visibility)? fn read_file(&self, path: impl AsRef<Path>) -> io::Result<Vec<u8, Self>> {
            ext::whole_file(self, path.as_ref())
        }
    };
}

/// [`PinnedAlloc`], [`ManagedAlloc`], [`DeviceArenaAlloc`], a [process-wide handle](crate::global), or a
/// reference to one. Sealed.
///
/// ```
/// use cuda_allocator::{CudaAlloc, Device, ManagedAlloc, Result, collections::Vec};
///
/// fn scratch<A: CudaAlloc>(alloc: &A, wanted: usize) -> Result<Vec<u8, A>> {
///     alloc.try_zeroed_vec(wanted.min(alloc.available() / 2))
/// }
///
/// let managed = ManagedAlloc::builder(&Device::auto()).limit(8 << 20).build()?;
/// assert_eq!(scratch(&managed, 1 << 30)?.len(), 4 << 20);
/// # Ok::<(), cuda_allocator::Error>(())
/// ```
pub trait CudaAlloc: Allocator + Clone + Send + Sync + Sealed {
    methods!();
}

impl<A: CudaAlloc> CudaAlloc for &A {}

macro_rules! implement {
    ($($name:ty),*) => {$(
        impl CudaAlloc for $name {}

        impl $name {
            methods!(pub);
        }
    )*};
}

implement!(PinnedAlloc, ManagedAlloc, DeviceArenaAlloc, global::Pinned, global::Managed, global::Arena);

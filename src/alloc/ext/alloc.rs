//! The allocators' methods, for code that is generic over them.

use std::{io, path::Path};

use allocator_api2::vec::Vec;
use bytemuck::{AnyBitPattern, Zeroable};

use super::read;
use crate::{
    alloc::{
        CudaAlloc,
        hasher::{self, DeviceHashMap, DeviceKey},
        memory::Backing,
        pool::{Snapshot, Stats},
        vectors,
    },
    error::{Error, Result},
};

/// The methods that every [`CudaAlloc`] has, for generic code.
///
/// ```
/// use cuda_allocator::{CudaAlloc, Device, ManagedAlloc, Result, collections::Vec, ext::AllocExt};
///
/// fn scratch<A: CudaAlloc>(alloc: &A, wanted: usize) -> Result<Vec<u8, A>> {
///     alloc.try_zeroed_vec(wanted.min(alloc.available() / 2))
/// }
///
/// let managed = ManagedAlloc::builder(&Device::auto()).limit(8 << 20).build()?;
/// assert_eq!(scratch(&managed, 1 << 30)?.len(), 4 << 20);
/// # Ok::<(), cuda_allocator::Error>(())
/// ```
pub trait AllocExt: CudaAlloc {
    /// The pool's figures now.
    fn stats(&self) -> Stats {
        self.pool().stats()
    }

    /// Starts [`Stats::peak`] again from what is in use now.
    fn reset_peak(&self) {
        self.pool().reset_peak();
    }

    /// A map of the pool's memory now. Other threads pause while it is made.
    fn snapshot(&self) -> Snapshot {
        self.pool().snapshot()
    }

    /// Gives back the memory that holds no live block, as [`PinnedAlloc::trim`](crate::PinnedAlloc::trim).
    fn trim(&self) -> usize {
        self.pool().trim()
    }

    /// An upper bound on what can still be allocated, as
    /// [`PinnedAlloc::available`](crate::PinnedAlloc::available).
    fn available(&self) -> usize {
        self.pool().available()
    }

    /// The kind of memory that the blocks are in.
    fn backing(&self) -> Backing {
        self.pool().backing()
    }

    /// Where kernels see the byte that `ptr` points to.
    ///
    /// # Errors
    /// As [`PinnedAlloc::device_address`](crate::PinnedAlloc::device_address).
    fn device_address<T: ?Sized>(&self, ptr: *const T) -> Result<u64> {
        self.pool().device_address(ptr.cast())
    }

    /// The pool's latest failure on any thread, which `AllocError` has no room for.
    fn last_error(&self) -> Option<Error> {
        self.pool().last_error()
    }

    /// A vector of `len` zeroed elements, at the speed of `memset`.
    ///
    /// # Errors
    /// As [`PinnedAlloc::try_zeroed_vec`](crate::PinnedAlloc::try_zeroed_vec).
    fn try_zeroed_vec<T: Zeroable>(&self, len: usize) -> Result<Vec<T, Self>> {
        vectors::zeroed(self, len)
    }

    /// A vector with a copy of `values`, at the speed of `memcpy`.
    ///
    /// # Errors
    /// As [`PinnedAlloc::try_copy_slice`](crate::PinnedAlloc::try_copy_slice).
    #[inline]
    fn try_copy_slice<T: Copy>(&self, values: &[T]) -> Result<Vec<T, Self>> {
        vectors::copied(self, values)
    }

    /// An empty map in this allocator's memory, which kernels can look keys up in.
    fn hash_map<K: DeviceKey, V: AnyBitPattern>(&self) -> DeviceHashMap<K, V, Self> {
        hasher::empty_map(self)
    }

    /// A vector with a whole file, as `std::fs::read` gives. It takes one block of the file's size.
    ///
    /// ```no_run
    /// use cuda_allocator::{ext::AllocExt, global::Pinned};
    ///
    /// let weights = Pinned.read_file("weights.bin")?;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of opening the file, and of [`read_to_end_in`](super::ReadExt::read_to_end_in).
    fn read_file(&self, path: impl AsRef<Path>) -> io::Result<Vec<u8, Self>> {
        read::whole_file(self, path.as_ref())
    }
}

impl<A: CudaAlloc> AllocExt for A {}

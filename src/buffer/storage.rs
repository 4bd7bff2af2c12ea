//! Device memory that a buffer has apart from its pool's pages.

use std::{alloc::Layout, any::Any, mem::MaybeUninit, ptr, sync::Arc};

use allocator_api2::vec::Vec;
use bytemuck::AnyBitPattern;

use super::{
    OnDevice,
    collection::Extent,
    order::{Home, Timeline},
    raw::RawBuffer,
};
use crate::{
    alloc::{
        CudaAlloc,
        memory::{Backing, Peers},
        pool::{Fence, Pool},
    },
    error::{Error, Result},
};

/// Dropping it gives the memory back. That happens once all work on the buffer is done, inside any call on the
/// pool, on any thread, and perhaps under one of the pool's locks. So it must not wait for a thread that may need
/// such a lock.
pub(super) trait Storage: Any + Send + Sync {
    /// How many bytes dropping it refunds to the pool's limit.
    fn charged(&self) -> usize;

    /// Refuses a home that the pool admits, if it cannot reach this memory.
    fn check_home(&self, _pool: &Pool, _home: &Home) -> Result<()> {
        Ok(())
    }

    /// Whether it may keep a pool alive. It then cannot count on a later call on its own pool to drop it, and must
    /// do as [`Self::let_go_after`] says.
    fn may_own_a_pool(&self) -> bool {
        false
    }

    /// Gives up any share in a pool once `fence` has passed. This call itself must not touch the fence.
    fn let_go_after(&self, _fence: Arc<dyn Fence>) {}
}

/// A buffer's storage, and the way to put its elements into its collection, which is empty until then.
pub(super) struct Apart<C> {
    pub(super) storage: Box<dyn Storage>,
    pub(super) refill: Refill<C>,
}

/// The bytes must be those of that many elements.
pub(super) type Refill<C> = unsafe fn(&mut C, usize, &[MaybeUninit<u8>]) -> Result<()>;

/// The CPU reaches pinned and managed elements in place, which it could not do in a storage.
pub(super) fn require_arena(pool: &Pool, operation: &'static str) -> Result<()> {
    pool.device().gpu(operation)?;
    let is_arena = pool.backing() == Backing::Device;
    is_arena.then_some(()).ok_or(Error::Unsupported { operation, feature: "a `DeviceArenaAlloc`" })
}

/// What an arena maps its memory through.
pub(super) fn peers_of<'a>(pool: &'a Pool, operation: &'static str) -> Result<&'a Arc<Peers>> {
    pool.peers().ok_or(Error::Unsupported { operation, feature: "virtual memory management" })
}

pub(super) fn layout_of<T>(len: usize) -> Result<Layout> {
    Layout::array::<T>(len).map_err(|_| Error::SizeOverflow { count: len, element_size: size_of::<T>() })
}

impl<T: AnyBitPattern, A: CudaAlloc> OnDevice<Vec<T, A>> {
    /// A buffer of the `len` elements at `address`.
    ///
    /// # Safety
    /// `alloc` is an arena. Its GPU may read and write those elements while `storage` lives, and all earlier work
    /// on them comes before the later work of the timeline's home.
    pub(super) unsafe fn in_storage(
        alloc: A,
        storage: impl Storage,
        address: u64,
        len: usize,
        timeline: Timeline,
    ) -> Self {
        let bytes = len * size_of::<T>();
        let extent = Extent { len, sent: bytes, returned: bytes, ..Extent::NOTHING };
        let mut raw = RawBuffer::unsent(Vec::new_in(alloc), extent, timeline);
        raw.set_address(address);
        raw.apart = Some(Apart { storage: Box::new(storage), refill });
        Self { raw }
    }

    /// Its storage, if it has one of this type.
    pub(super) fn storage<S: Storage>(&self) -> Option<&S> {
        (&*self.raw.apart.as_ref()?.storage as &dyn Any).downcast_ref()
    }

    pub(super) fn storage_mut<S: Storage>(&mut self) -> Option<&mut S> {
        (&mut *self.raw.apart.as_mut()?.storage as &mut dyn Any).downcast_mut()
    }
}

/// # Safety
/// `bytes` are those of `len` elements.
unsafe fn refill<T, A: CudaAlloc>(
    elements: &mut Vec<T, A>,
    len: usize,
    bytes: &[MaybeUninit<u8>],
) -> Result<()> {
    let alloc = elements.allocator().clone();
    let block = alloc.pool().allocate(layout_of::<T>(len)?)?;
    // SAFETY: the block is new, `alloc`'s, and as long as the bytes.
    unsafe {
        ptr::copy_nonoverlapping(bytes.as_ptr(), block.as_ptr().cast(), bytes.len());
        *elements = Vec::from_raw_parts_in(block.as_ptr().cast(), len, len, alloc);
    }
    Ok(())
}

//! The host's handle to a heap that kernels allocate from.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::{LaunchArgs, PushKernelArg};

use super::{
    census::{HeapStats, Metadata},
    layout::{Control, Counter, GROUP_PAGES, Group, Region, SET_LEVELS, pages_in},
    memory::HeapMemory,
};
use crate::{
    DeviceArenaAlloc, Error, Result, Snapshot,
    allocators::sealed::Sealed,
    driver::{Context, linear},
};

/// Device memory that kernels `malloc`, `realloc` and `free`, through `cuda_allocator.cuh`.
///
/// Pass `&heap` as a kernel argument for a parameter of type `cuda_allocator::Heap`. Any number of
/// kernels may use it at once, on any streams of its device's context. That they keep to their own
/// blocks, and free each once, is part of each launch's safety condition.
///
/// Every method but [`new`](Self::new) and [`size`](Self::size) waits for all work in the context, as
/// the drop does, so none may run while a stream of that context captures a graph.
///
/// ```no_run
/// # use cuda_allocator::{Device, DeviceArenaAlloc, KernelHeap};
/// # fn launch(heap: &KernelHeap) -> cuda_allocator::Result<()> { Ok(()) }
/// let arena = DeviceArenaAlloc::new(&Device::cuda(0)?)?;
/// let mut heap = KernelHeap::new(&arena, 64 << 20)?;
/// launch(&heap)?;
/// while heap.stats()?.failures > 0 {
///     heap.grow(heap.size())?;
///     heap.reset()?;
///     launch(&heap)?;
/// }
/// # Ok::<(), cuda_allocator::Error>(())
/// ```
#[derive(Debug)]
pub struct KernelHeap {
    memory: HeapMemory,
    region: Region,
    size: usize,
    multiprocessors: u32,
}

impl KernelHeap {
    /// An empty heap of `bytes`, of which about 1.1% is metadata. It needs no compiler, and is ready
    /// when this returns. Its memory, rounded up to the driver's 2 MiB, counts against `arena`'s limit.
    ///
    /// # Errors
    /// [`Error::NeedsGpu`] on the host, [`Error::HeapSize`] below 1 MiB or above the card's memory or
    /// 512 GiB, [`Error::LimitReached`], or the driver's refusal.
    pub fn new(arena: &DeviceArenaAlloc, bytes: usize) -> Result<Self> {
        let memory = HeapMemory::new(arena.pool(), bytes)?;
        let multiprocessors = arena.pool().device().capabilities().multiprocessors;
        let region = Region::new(memory.base(), pages_in(bytes), multiprocessors);
        let mut heap = Self { memory, region, size: bytes, multiprocessors };
        heap.format(0)?;
        Ok(heap)
    }

    /// The bytes given to [`new`](Self::new) and to every [`grow`](Self::grow) since.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Adds `bytes` to the heap. Every live block stays where it is, and the counters keep their values.
    /// A `Heap` that a kernel or a graph stored earlier stays valid, but cannot take the new pages.
    ///
    /// # Errors
    /// [`Error::Unsupported`] on a device without virtual memory management, and otherwise as for
    /// [`new`](Self::new). The heap is then as it was.
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        let (size, largest) = (self.size.saturating_add(bytes), self.memory.largest());
        if size > largest {
            return Err(Error::HeapSize { requested: size, min: self.size, max: largest });
        }
        self.context().synchronize()?;
        let old_pages = self.region.pages as usize;
        self.memory.cover(pages_in(size))?;
        self.region = Region::new(self.region.base, pages_in(size), self.multiprocessors);
        self.size = size;
        self.format(old_pages)
    }

    /// Frees every block at once, and zeroes the counters.
    ///
    /// # Errors
    /// The driver's, such as an earlier kernel's fault.
    pub fn reset(&mut self) -> Result<()> {
        self.context().synchronize()?;
        self.format(0)
    }

    /// What the heap holds, and why a `malloc` gave null. It reads and checks all the metadata.
    ///
    /// # Errors
    /// The driver's, or [`Error::HeapDamaged`] if a kernel freed what it did not own, wrote outside its
    /// blocks, or was launched by another thread during this call.
    pub fn stats(&self) -> Result<HeapStats> {
        self.metadata()?.stats()
    }

    /// A map of the heap's pages. Free slots in slabs, which serve only their own size, show as cached.
    ///
    /// # Errors
    /// As for [`stats`](Self::stats).
    pub fn snapshot(&self) -> Result<Snapshot> {
        self.metadata()?.snapshot()
    }

    pub(super) fn context(&self) -> &Context {
        self.memory.context()
    }

    pub(super) fn region(&self) -> &Region {
        &self.region
    }

    /// Waits for the device and copies the metadata.
    pub(super) fn metadata(&self) -> Result<Metadata> {
        self.context().synchronize()?;
        let count = self.region.groups as usize;
        let mut groups = try_vec::<Group>(count)?;
        // SAFETY: the groups lie in the heap's memory, the last one lowest. They are plain numbers, and
        // the copy has written all `count` of them before the length is set.
        unsafe {
            let (first, len) = (self.region.group_address(count - 1), count * size_of::<Group>());
            linear::download(self.context(), first, groups.as_mut_ptr().cast(), len)?;
            groups.set_len(count);
        }
        // SAFETY: the control block lies in the heap's memory.
        let control = unsafe { self.fetch(self.region.control_address()) }?;
        Ok(Metadata { region: self.region, control, groups })
    }

    /// # Safety
    /// A `T` at `address` lies in the heap's memory.
    pub(super) unsafe fn fetch<T: Pod>(&self, address: u64) -> Result<T> {
        let mut value: T = Zeroable::zeroed();
        // SAFETY: the caller's promise, and any bytes are a `T`.
        unsafe { linear::download(self.context(), address, (&raw mut value).cast(), size_of::<T>()) }?;
        Ok(value)
    }

    /// Writes the metadata of the pages from `first` on as free, and keeps that of those before.
    fn format(&mut self, first: usize) -> Result<()> {
        let (context, region) = (self.context(), &self.region);
        let lowest = region.group_address(region.groups as usize - 1);
        let kept = match first.div_ceil(GROUP_PAGES) {
            0 => region.base,
            groups => region.group_address(groups - 1),
        };
        let rovers = region.control_address() + offset_of!(Control, rovers) as u64;
        // SAFETY: all of it is this heap's metadata, and the caller has waited for its kernels.
        unsafe {
            linear::zero(context, lowest, (kept - lowest) as usize)?;
            linear::zero(context, rovers, size_of::<[Counter; 2]>())?;
        }
        let mut bits = first..region.pages as usize;
        for level in 0..SET_LEVELS {
            if bits.is_empty() {
                break;
            }
            let words = bits.start / 64..bits.end.div_ceil(64);
            let (low, high) = (words.start, words.end - 1);
            let address = |word: usize| region.free_word_address(level, word);
            // SAFETY: as above, and each level has no more words than the heap has groups.
            unsafe {
                let head = self.fetch::<u64>(address(low))? | u64::MAX << (bits.start % 64);
                let tail =
                    u64::MAX >> (words.end * 64 - bits.end) & if low == high { head } else { u64::MAX };
                linear::fill_words(context, address(high), size_of::<Group>(), words.len(), u64::MAX)?;
                linear::fill_words(context, address(low), size_of::<Group>(), 1, head)?;
                linear::fill_words(context, address(high), size_of::<Group>(), 1, tail)?;
            }
            bits = words;
        }
        Ok(())
    }
}

/// An empty vector with room for `len` elements.
pub(super) fn try_vec<T>(len: usize) -> Result<Vec<T>> {
    let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize);
    let bytes = bytes.ok_or(Error::SizeOverflow { count: len, element_size: size_of::<T>() })?;
    let mut vector = Vec::new();
    let refused = |error: &dyn ToString| Error::System {
        call: "the global allocator",
        bytes,
        reason: error.to_string(),
    };
    vector.try_reserve_exact(len).map_err(|error| refused(&error))?;
    Ok(vector)
}

// SAFETY: it passes the `Region`, which is what the header's `Heap` holds, and which the borrow keeps
// alive and unchanged until the launch.
unsafe impl<'a, 'b: 'a> PushKernelArg<&'b KernelHeap> for LaunchArgs<'a> {
    fn arg(&mut self, heap: &'b KernelHeap) -> &mut Self {
        self.arg(&heap.region)
    }
}

static_assertions::assert_impl_all!(KernelHeap: Send, Sync);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;

    #[test]
    #[ignore = "needs a GPU"]
    fn without_virtual_memory_a_heap_works_but_cannot_grow() -> Result<()> {
        let device = Device::cuda(0)?.claiming(|capabilities| capabilities.virtual_memory = false);
        let arena = DeviceArenaAlloc::new(&device)?;
        let mut heap = KernelHeap::new(&arena, 5 << 20)?;
        assert!(matches!(heap.grow(1 << 20), Err(Error::Unsupported { .. })));
        assert_eq!((heap.size(), heap.stats()?.largest_free), (5 << 20, 78 << 16));
        drop(heap);
        assert_eq!((arena.stats().reserved, arena.last_error()), (0, None));
        Ok(())
    }
}

//! The host's handle to a heap that kernels allocate from.

use std::sync::Arc;

use bytemuck::{AnyBitPattern, Pod, Zeroable};
use cudarc::{
    driver::{CudaModule, DeviceRepr, LaunchArgs, PushKernelArg},
    nvrtc::Ptx,
};

use super::{
    growing::supplier::{Extent, HeapSupplier},
    inspect::{
        Inspector, Kernels, ListKernels,
        census::check_reports,
        results::{Jagged, KernelVector},
        stats::HeapStats,
    },
    layout::{Control, Region, pages_in},
    memory::HeapMemory,
};
use crate::{
    alloc::{DeviceArenaAlloc, pool::Snapshot, sealed::Sealed},
    error::{Error, Result},
    sys::driver::{doorbell::Doorbell, stream::StreamRef},
};

/// Device memory that kernels `malloc`, `realloc` and `free`: through `cuda_allocator.cuh`, or through
/// [`link`](Self::link) if they are written in Rust or in CUDA C++ that knows nothing of this crate.
///
/// Pass `&heap` as a kernel argument for a parameter of type `cuda_allocator::Heap`. Any number of
/// kernels may use it at once, on any streams of its device's context. That they keep to their own
/// blocks, and free each once, is part of each launch's safety condition. So is that a graph which
/// captured the launch is not replayed during a call that takes `&mut self`. One from cudarc's own
/// `begin_capture` keeps nothing alive, so it is not replayed during or after the heap's drop either.
///
/// The methods whose names end in `_on` wait only for the streams that they are given. Those that read,
/// grow, trim or reset the heap otherwise wait for all work in the context, as the drop does. Such a method gives
/// [`Error::Capturing`], and changes nothing, inside [`Graph::capture`](crate::Graph::capture) and while
/// the default stream is part of a capture. Another thread's capture does not hinder it, and stays valid.
///
/// A [`Graph`](crate::Graph) that has the heap as an argument keeps its memory past the drop, as a linked
/// module does. Once those have gone, the arena's `trim` releases it, as does a request that the arena
/// would otherwise refuse.
///
/// ```no_run
/// # use cuda_allocator::{Device, DeviceArenaAlloc, KernelHeap};
/// # fn launch(heap: &KernelHeap) -> cuda_allocator::Result<()> { Ok(()) }
/// let arena = DeviceArenaAlloc::new(&Device::cuda(0)?)?;
/// let heap = KernelHeap::growing(&arena)?;
/// launch(&heap)?;
/// heap.check()?;
/// # Ok::<(), cuda_allocator::Error>(())
/// ```
#[derive(Debug)]
pub struct KernelHeap {
    pub(super) memory: HeapMemory,
    pub(super) kernels: Kernels,
    /// What kernels receive.
    pub(super) region: Region,
    /// That of a heap from `new`.
    pub(super) size: usize,
}

impl KernelHeap {
    /// An empty heap of `bytes`, which kernels cannot exceed. About 1.1% of it is metadata. It needs no compiler, and is ready
    /// when this returns, for which it waits for the default stream. Its memory, rounded up to the
    /// driver's 2 MiB, counts against `arena`'s limit.
    ///
    /// The first heap of a context also loads the kernels that check and read heaps, unless
    /// [`compile`](fn@crate::compile) has. The driver may wait for running kernels to do that. They and
    /// their 2 MiB of scratch memory stay with the context, outside any limit.
    ///
    /// # Errors
    /// [`Error::NeedsGpu`] on the host, [`Error::HeapSize`] below 1 MiB or above the card's memory or
    /// 512 GiB, [`Error::LimitReached`], [`Error::NotEnoughMemory`], or the driver's refusal.
    pub fn new(arena: &DeviceArenaAlloc, bytes: usize) -> Result<Self> {
        let kernels = Kernels::load(arena.pool().device().gpu("a kernel heap")?)?;
        let memory = HeapMemory::new(arena.pool(), bytes)?;
        let multiprocessors = arena.pool().device().capabilities().multiprocessors;
        let region = Region::new(memory.base(), pages_in(bytes), multiprocessors);
        let heap = Self { memory, kernels, region, size: bytes };
        heap.format(region, 0)?;
        Ok(heap)
    }

    /// The bytes that a [growing](Self::growing) heap holds now. Of any other, those given to [`new`](Self::new) and to
    /// every [`grow`](Self::grow) since.
    pub fn size(&self) -> usize {
        let held =
            |doorbell: &Doorbell<HeapSupplier>| doorbell.lock().map_or(0, |supplier| supplier.groups.held());
        self.memory.doorbell().map_or(self.size, held)
    }

    /// Loads `ptx`, from any compiler, as a module that allocates from this heap. That holds for its `malloc`,
    /// `free`, `new` and `delete`, and for `GlobalHeap` of the crate `cuda-allocator-kernel`. A Rust kernel that
    /// uses that crate is always loaded this way. It needs no NVRTC. In [debug mode](crate::Builder::debug) the module
    /// gets the [checked heap](crate::CompileOptions::checked).
    ///
    /// The module follows the heap's growth, and keeps its memory for as long as the module or one of its kernels
    /// lives. Each launch's safety condition includes that:
    ///
    /// - it overlaps no call that takes `&mut self`;
    /// - it frees no block of another allocator, such as one from CUDA's `malloc` in another module.
    ///
    /// If a kernel traps or faults after the heap gave it null, the calls that then fail give
    /// [`Error::KernelOutOfMemory`]. So does `?` on an error of cudarc's.
    ///
    /// The driver compiles the PTX, which takes seconds until its cache has it. This call waits for the default
    /// stream, and the driver may wait for running kernels. If a kernel recurses or calls through pointers, this
    /// raises the context's `CU_LIMIT_STACK_SIZE` for about 32 levels, or for as many as fit in a thirty-second of the
    /// card's memory. A fault beyond that gives [`Error::KernelStackOverflow`].
    ///
    /// ```no_run
    /// # use cuda_allocator::{KernelHeap, Result, cudarc::nvrtc::Ptx};
    /// # fn run(heap: &KernelHeap) -> Result<()> {
    /// let module = heap.link(Ptx::from_file("simulation.ptx"))?; // from `nvcc -ptx simulation.cu`
    /// let kernel = module.load_function("simulate")?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::Link`], with the driver's log, if the PTX is malformed, is too new for the driver or the GPU, or
    /// needs a symbol that it does not define. The same error for a cubin, for a file that cannot be read, and for
    /// PTX below compute 7.0 that may rely on a warp's lanes running in step. Otherwise the driver's.
    pub fn link(&self, ptx: Ptx) -> Result<Arc<CudaModule>> {
        let doorbell = self.memory.doorbell().cloned();
        let cause = Arc::new(move || doorbell.as_ref()?.last_failure());
        let module = self.memory.links().load(self.memory.device(), self.region, cause, &ptx);
        self.memory.doorbell().map(Doorbell::expect_ring);
        module
    }

    /// The heap as foreign code takes it. It is valid for as long as the heap is. After a
    /// fixed heap's [`grow`](Self::grow), only a new one reaches the new pages.
    ///
    /// ```no_run
    /// # use cuda_allocator::{KernelHeap, RawHeap};
    /// unsafe extern "C" {
    ///     // In C++: extern "C" void run_simulation(cuda_allocator::Heap heap);
    ///     fn run_simulation(heap: RawHeap);
    /// }
    /// # fn run(heap: &KernelHeap) {
    /// // SAFETY: the heap outlives the call, which launches its kernels in the heap's context.
    /// unsafe { run_simulation(heap.as_raw()) };
    /// # }
    /// ```
    pub fn as_raw(&self) -> RawHeap {
        bytemuck::cast(self.region)
    }

    /// Adds `bytes` to the heap. Every live block stays where it is, and the counters keep their values. A heap grows at
    /// both ends, each rounded to the driver's 2 MiB, so it can take up to 4 MiB more of the arena's limit than its size.
    ///
    /// A [growing](Self::growing) heap needs this only to spare a kernel its stalls, and takes whole multiples of 4 MiB
    /// with their metadata. Of any other, a `Heap` that a kernel or a graph stored earlier stays valid, but cannot take
    /// the new pages, and in checked mode counts a block that lies on them as foreign.
    ///
    /// A heap that was made while the process was short of addresses, as under `ulimit -v`, has less room to
    /// grow than the card. [`Error::HeapSize`] then says how much.
    ///
    /// ```no_run
    /// # use cuda_allocator::{KernelHeap, Result};
    /// # fn run(mut heap: KernelHeap) -> Result<()> {
    /// heap.grow(1 << 30)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::Unsupported`] on a device without virtual memory management, [`Error::Capturing`], and
    /// otherwise as for [`new`](Self::new). The heap then has all its blocks, and its old size unless only
    /// telling a linked module failed.
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        if let Some(doorbell) = self.memory.doorbell() {
            self.grow_ahead(doorbell, bytes)?;
            return self.memory.links().forget_notes(self.memory.context());
        }
        let (size, largest) = (self.size.saturating_add(bytes), self.memory.largest());
        if size > largest {
            return Err(Error::HeapSize { requested: size, min: self.size, max: largest });
        }
        self.memory.wait()?;
        let grown = Region::new(self.region.base, pages_in(size), self.region.multiprocessors);
        self.memory.cover(grown.pages as usize)?;
        // Kernels must not learn of pages whose metadata a failure left unwritten.
        self.format(grown, self.region.pages as usize)?;
        (self.region, self.size) = (grown, size);
        self.memory.links().follow(self.memory.context(), grown)?;
        self.memory.links().forget_notes(self.memory.context())
    }

    /// Frees every block at once, zeroes the counters, and so mends a damaged heap. It keeps its memory.
    ///
    /// # Errors
    /// [`Error::Capturing`], or an earlier kernel's fault: [`Error::KernelOutOfMemory`] or
    /// [`Error::KernelPanicked`] for a linked kernel, and otherwise the driver's error.
    pub fn reset(&mut self) -> Result<()> {
        match self.memory.doorbell() {
            Some(doorbell) => self.reset_growing(doorbell),
            None => self.memory.wait().and_then(|()| self.format(self.region, 0)),
        }?;
        self.memory.links().forget_notes(self.memory.context())
    }

    /// Fails if a call has given null since the heap was made or reset. It costs a wait and one small copy.
    ///
    /// ```no_run
    /// # use cuda_allocator::{KernelHeap, Result};
    /// # fn run(heap: KernelHeap, launch: fn(&KernelHeap)) -> Result<()> {
    /// launch(&heap);
    /// heap.check()?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::KernelCallsFailed`], with the reason why a growing heap did not grow. [`Error::HeapDamaged`] if a
    /// null came from damage. In checked mode, [`Error::BlockOverrun`] or [`Error::WriteAfterFree`]. Otherwise as for
    /// [`reset`](Self::reset).
    pub fn check(&self) -> Result<()> {
        self.memory.wait()?;
        // SAFETY: the stream is of the heap's context.
        self.refuse_failures(unsafe { self.failures_through(StreamRef::default_of(self.memory.context())) }?)
    }

    /// What the heap holds, and why a `malloc` gave null. It checks all the metadata.
    ///
    /// ```no_run
    /// # use cuda_allocator::{KernelHeap, Result};
    /// # fn run(heap: KernelHeap) -> Result<()> {
    /// let stats = heap.stats()?;
    /// assert_eq!(stats.blocks, 0, "a kernel has leaked: {stats}");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::HeapDamaged`] if a kernel freed what it did not own, wrote outside its blocks, or was
    /// launched by another thread during this call. [`Error::System`] if the host has no room for a digest
    /// of the metadata. In checked mode, [`Error::BlockOverrun`] or [`Error::WriteAfterFree`]. Otherwise as for
    /// [`reset`](Self::reset).
    pub fn stats(&self) -> Result<HeapStats> {
        self.stats_of(&self.inspect()?)
    }

    /// The heap's live blocks, which print by size, and a map of its pages. Free slots in slabs, which serve only their
    /// own size, show as cached.
    ///
    /// # Errors
    /// As for [`stats`](Self::stats).
    pub fn snapshot(&self) -> Result<Snapshot> {
        self.inspect()?.snapshot()
    }

    /// The first `len` elements of the live block at `address`, which a kernel got from this heap.
    ///
    /// ```no_run
    /// # use cuda_allocator::{KernelHeap, Result};
    /// # fn run(heap: KernelHeap, address: u64) -> Result<()> {
    /// // A kernel has stored the result of `heap.malloc(400)` where the CPU found `address`.
    /// let samples: Vec<f32> = heap.read(address, 100)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::NotABlock`] for any other address, [`Error::BlockTooShort`], [`Error::System`] if the
    /// result does not fit in memory, and otherwise as for [`reset`](Self::reset).
    pub fn read<T: AnyBitPattern>(&self, address: u64, len: usize) -> Result<Vec<T>> {
        self.inspect()?.read(address, len)
    }

    /// The elements of every vector. The GPU packs many small ones for each transfer, so the cost follows
    /// their number and their bytes, wherever they lie and however large the heap is. For very many,
    /// [`gather`](Self::gather) is far quicker.
    ///
    /// ```no_run
    /// # use cuda_allocator::{DeviceVec, KernelHeap, KernelVector, Result};
    /// # fn run(heap: KernelHeap, vectors: DeviceVec<KernelVector<u32>>) -> Result<()> {
    /// // A kernel has filled `vectors`, which it took as `cuda_allocator::Vector<unsigned>*`.
    /// let results = heap.read_vectors(&vectors.into_host()?)?;
    /// println!("the first thread left {:?}", results.get(0));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`read`](Self::read), for the first vector that has elements and is not in a live
    /// block, and [`Error::SizeOverflow`] if their lengths add up to more than a `Vec` can hold.
    pub fn read_vectors<T: AnyBitPattern>(&self, vectors: &[KernelVector<T>]) -> Result<Jagged<T>> {
        self.inspect()?.read_vectors(vectors)
    }

    pub(crate) fn list_kernels(&self) -> &ListKernels {
        &self.kernels.lists
    }

    /// The address of the first page, and the number of pages once the stream has done its work so far.
    ///
    /// # Safety
    /// The stream is of the heap's context.
    pub(crate) unsafe fn pages(&self, stream: StreamRef<'_>) -> Result<(u64, u64)> {
        // SAFETY: the caller's promise.
        let region = *unsafe { self.inspect_through(stream) }?.region();
        Ok((region.base, region.pages.into()))
    }

    pub(super) fn stats_of(&self, inspector: &Inspector<'_>) -> Result<HeapStats> {
        Ok(HeapStats { size: self.size() as u64, peak: self.peak()? as u64, ..inspector.census()?.stats()? })
    }

    /// The number of nulls, or the damage or the stray write that has been found.
    ///
    /// # Safety
    /// The stream is of the heap's context.
    pub(super) unsafe fn failures_through(&self, stream: StreamRef<'_>) -> Result<u64> {
        // SAFETY: the caller's condition is the same.
        let control = unsafe { self.control_through(stream) }?;
        if control.checks.salt != 0 {
            // SAFETY: as above.
            unsafe { self.inspect_through(stream) }?.audit(&control.checks)?;
        }
        check_reports(&control).map(|()| control.failures.value)
    }

    pub(super) fn refuse_failures(&self, failures: u64) -> Result<()> {
        let cause = self.memory.doorbell().and_then(Doorbell::last_failure).map(Box::new);
        if failures == 0 { Ok(()) } else { Err(Error::KernelCallsFailed { failures, cause }) }
    }

    /// Waits for the context, and then reads through its default stream.
    pub(super) fn inspect(&self) -> Result<Inspector<'_>> {
        self.memory.wait()?;
        // SAFETY: the stream is of the heap's context.
        unsafe { self.inspect_through(StreamRef::default_of(self.memory.context())) }
    }

    /// The same for the control block alone.
    pub(super) fn inspect_control(&self) -> Result<Control> {
        self.memory.wait()?;
        // SAFETY: the stream is of the heap's context.
        unsafe { self.control_through(StreamRef::default_of(self.memory.context())) }
    }

    /// # Safety
    /// The stream is of the heap's context.
    pub(super) unsafe fn control_through(&self, stream: StreamRef<'_>) -> Result<Control> {
        // SAFETY: the caller's promise, and every heap has a control block.
        unsafe { self.inspector(self.region.with_groups(0), stream) }.control()
    }

    /// A growing heap is taken at the size that it has after the stream's work so far.
    ///
    /// # Safety
    /// The stream is of the heap's context.
    pub(super) unsafe fn inspect_through<'a>(&'a self, stream: StreamRef<'a>) -> Result<Inspector<'a>> {
        let mut region = self.region;
        if let Some(doorbell) = self.memory.doorbell() {
            // SAFETY: the caller's promise.
            let seen = Extent(unsafe { self.control_through(stream) }?.growth.published());
            // Kernels can write anything there.
            region = region.with_groups(seen.groups().min(doorbell.lock()?.groups.len()));
        }
        // SAFETY: the caller's promise, and the heap has at least that size.
        Ok(unsafe { self.inspector(region, stream) })
    }

    /// # Safety
    /// The stream is of the heap's context, and `region` is the heap's or a part of it.
    pub(super) unsafe fn inspector<'a>(&'a self, region: Region, stream: StreamRef<'a>) -> Inspector<'a> {
        // SAFETY: the caller's promise, and the borrow keeps the heap mapped.
        unsafe { Inspector::new(region, &self.kernels, stream) }
    }
}

// SAFETY: it passes the `Region`, which is what the header's `Heap` holds, and which the borrow keeps
// alive and unchanged until the launch.
unsafe impl<'a, 'b: 'a> PushKernelArg<&'b KernelHeap> for LaunchArgs<'a> {
    fn arg(&mut self, heap: &'b KernelHeap) -> &mut Self {
        heap.memory.lend_to_capture();
        heap.memory.doorbell().map(Doorbell::expect_ring);
        self.arg(&heap.region)
    }
}

/// A [`KernelHeap`] as the 24 plain bytes of C++'s `cuda_allocator::Heap`, from [`KernelHeap::as_raw`]. It can
/// be passed to a foreign function or a kernel, or be stored in a struct that one reads. It keeps nothing alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct RawHeap([u64; 3]);

// SAFETY: it is `repr(C)` plain numbers.
unsafe impl DeviceRepr for RawHeap {}

static_assertions::assert_impl_all!(KernelHeap: Send, Sync);

#[cfg(test)]
mod tests {
    use cudarc::driver::LaunchConfig;

    use super::*;
    use crate::{heap::compile::CompileOptions, sys::device::Device};

    #[test]
    #[ignore = "needs a GPU"]
    fn the_calls_for_older_gpus_serve_a_linked_kernel() -> Result<()> {
        const THREADS: u32 = 1 << 18;
        let device = Device::cuda(0)?.claiming(|capabilities| capabilities.compute_capability = (7, 5));
        let (heap, options) =
            (KernelHeap::new(&DeviceArenaAlloc::new(&device)?, 1 << 30)?, CompileOptions::new());
        let source = include_str!("../../benches/kernel_heap/linked_list.cu");
        let ptx = Ptx::from_binary(options.flag("-arch=compute_75").image(source, (7, 5))?);
        let (kernel, stream) = (heap.link(ptx)?.load_function("lists")?, device.default_stream()?);
        let mut sums = stream.alloc_zeros::<u32>(THREADS as usize)?;
        // SAFETY: the arguments match the kernel's, and the heap has room for all its lists.
        unsafe {
            stream
                .launch_builder(&kernel)
                .arg(&mut sums)
                .arg(&THREADS)
                .launch(LaunchConfig::for_num_elems(THREADS))
        }?;
        let expected = (0..THREADS).map(|thread| (0..thread.wrapping_mul(2_654_435_761) >> 25).sum::<u32>());
        assert!(stream.clone_dtoh(&sums)?.into_iter().eq(expected));
        assert_eq!(heap.stats()?.blocks, 0);
        Ok(())
    }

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
        // SAFETY: no kernel has used it.
        unsafe { KernelHeap::new(&arena, 5 << 20)?.release_on(&[]) }?;
        assert_eq!((arena.stats().reserved, arena.trim(), arena.stats().reserved), (81 << 16, 81 << 16, 0));
        Ok(())
    }
}

//! A captured graph that owns what it uses.

use std::{
    alloc::Layout,
    fmt,
    panic::{self, AssertUnwindSafe},
    ptr::NonNull,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use cudarc::driver::CudaStream;

use super::order::{Capture, Home, Replayable};
use crate::{
    alloc::{
        SharedPool,
        pool::{PrivateBlocks, release_orphans},
    },
    error::{Error, Result},
    sys::driver,
};

/// Work that was captured once and can be launched many times, at the cost of one launch.
///
/// It holds every buffer and kernel heap that the work takes, and the memory of the buffers that were made in it. A held
/// one may be dropped, and its memory then outlasts the graph's last launch. Each launch is ordered among the buffers'
/// other uses, on whatever streams those are. Dropping the graph does not wait.
///
/// ```no_run
/// use cuda_allocator::{Device, DeviceArenaAlloc, Error, Graph, IntoDevice, OnDevice, collections::Vec};
///
/// let device = Device::cuda(0)?;
/// let (arena, stream) = (DeviceArenaAlloc::new(&device)?, device.default_stream()?.fork()?);
/// let input = arena.try_copy_slice(&[1u32, 2, 3])?.into_device(&stream)?;
///
/// // SAFETY: the work uses nothing but buffers, and `output` is read only after a launch.
/// let (mut graph, output) = unsafe {
///     Graph::capture(&stream, || {
///         let mut output = OnDevice::<Vec<u32, _>>::zeroed(&arena, 4, &stream)?;
///         output.slice_mut(1..)?.copy_from(&input)?;
///         Ok::<_, Error>(output)
///     })
/// }?;
/// graph.launch()?;
/// assert_eq!(output.into_host()?, [0, 1, 2, 3]);
/// # Ok::<(), Error>(())
/// ```
pub struct Graph(Replayable);

impl Graph {
    /// Captures the work that `work` queues on `stream`, and on streams that join it, without running it. Gives the
    /// graph and what `work` returned.
    ///
    /// `work` may make and drop buffers with `zeroed`, `uninit` and `try_clone`. One that it keeps is written anew
    /// by each launch. Any other stream of the context but the default joins the capture when `work` first uses a
    /// buffer on it, and is joined back at the end. This crate's calls that
    /// involve the CPU, such as `into_device` or `wait`, are refused on every stream, and the capture stays valid.
    ///
    /// # Safety
    /// At every [`launch`](Self::launch), until the GPU has run it:
    /// - All else that the work uses is alive, such as its kernels' modules, a `CudaSlice`, or memory or a heap
    ///   that was passed by address, and the conditions of the work's own `unsafe` calls hold again. A buffer that
    ///   was given to a launch builder or to `device_ptr` before `work` began counts as passed by address.
    /// - During the call to `launch`, no held buffer is in another thread's call, in a launch builder that is launched
    ///   later, or under the guard of `device_ptr`. Drops are exempt, and so are reads of a buffer that the graph
    ///   only reads.
    ///
    /// A buffer that is made in `work` is not read before the first launch, nor at all if the capture fails.
    ///
    /// # Errors
    /// Those of `work`, [`Error::Capturing`] if the stream or this thread already captures, or
    /// [`Error::Driver`] if a call spoilt the capture. [`Error::Unsupported`] for the default stream, and with
    /// cudarc's event tracking off, for a use on a joined stream that is no buffer's home. The capture has then
    /// ended, as it has after a panic in `work`.
    pub unsafe fn capture<T, E: From<Error>>(
        stream: &Arc<CudaStream>,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<(Self, T), E> {
        let capture = Capture::begin(Home::new(stream)?)?;
        let outcome = panic::catch_unwind(AssertUnwindSafe(work));
        let graph = driver::refuse_inherited().and_then(|()| capture.end());
        // A pool that was dropped meanwhile could not ask about the stream.
        release_orphans();
        let value = outcome.unwrap_or_else(|panic| panic::resume_unwind(panic))?;
        Ok((Self(graph?), value))
    }

    /// Queues the work on the graph's stream, after the conflicting uses of its buffers. Does not wait,
    /// unless the work has a copy from pinned to pinned memory, which CUDA does at once.
    ///
    /// It is quickest when that stream is the home of all the buffers. Otherwise it also follows all the work so
    /// far on their homes.
    ///
    /// # Errors
    /// Nothing is queued, and the graph stays as it was.
    /// - [`Error::CannotReplay`] once `into_host` has taken one of its buffers, or between `wait` and
    ///   [`resume`](crate::OnDevice::resume) on one.
    /// - [`Error::Capturing`] while its stream or a buffer's home captures.
    /// - [`Error::PerThreadStream`] if it was captured on another thread's per-thread stream.
    /// - [`Error::Driver`].
    pub fn launch(&mut self) -> Result<()> {
        // SAFETY: the promise that was made to `capture`.
        unsafe { self.0.launch() }
    }

    /// The stream that it was captured on, and runs on.
    pub fn stream(&self) -> &Arc<CudaStream> {
        self.0.home().cudarc()
    }
}

static_assertions::assert_impl_all!(Graph: Send, Sync);

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Graph").field(&self.stream().cu_stream()).finish()
    }
}

/// The memory of the buffers that were made and dropped in a capture. Later work of the same stream in that
/// capture may use it again, and it returns to its pools after the graph's last launch.
pub(super) struct Spares {
    origin: Home,
    sets: Mutex<Vec<SpareSet>>,
}

struct SpareSet {
    pool: Arc<SharedPool>,
    stream: u64,
    blocks: PrivateBlocks,
}

impl Spares {
    /// A block for a buffer that is being made in `capture`.
    pub(super) fn take(
        capture: &Capture,
        pool: &Arc<SharedPool>,
        layout: Layout,
        home: &Home,
    ) -> Result<NonNull<u8>> {
        let spare = Self::with_set(capture, pool, home, |blocks| pool.take_private(blocks, layout));
        // Work from before the capture is in no order with the graph's, so no waiting block will do.
        spare.map_or_else(|| pool.allocate(layout), Ok)
    }

    /// # Safety
    /// It is a live block of `pool` with this layout, and only the capture's work on `home` so far uses it.
    pub(super) unsafe fn give(
        capture: &Capture,
        pool: &Arc<SharedPool>,
        block: NonNull<u8>,
        layout: Layout,
        home: &Home,
    ) {
        // SAFETY: the caller's promise.
        Self::with_set(capture, pool, home, |blocks| unsafe { pool.keep_private(blocks, block, layout) });
    }

    fn with_set<T>(
        capture: &Capture,
        pool: &Arc<SharedPool>,
        home: &Home,
        action: impl FnOnce(&mut PrivateBlocks) -> T,
    ) -> T {
        let this = capture.spares(|| Self { origin: capture.origin().clone(), sets: Mutex::default() });
        let mut sets = this.sets();
        let known = sets.iter().position(|set| Arc::ptr_eq(&set.pool, pool) && set.stream == home.id());
        let index = known.unwrap_or_else(|| {
            sets.push(SpareSet { pool: pool.clone(), stream: home.id(), blocks: PrivateBlocks::default() });
            sets.len() - 1
        });
        action(&mut sets[index].blocks)
    }

    fn sets(&self) -> MutexGuard<'_, Vec<SpareSet>> {
        self.sets.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Spares {
    fn drop(&mut self) {
        if driver::is_inherited() {
            return;
        }
        for SpareSet { pool, blocks, .. } in std::mem::take(&mut *self.sets()) {
            // SAFETY: only the graph used them. It has gone, and all its launches were on this stream.
            unsafe { pool.free_private_after(blocks, self.origin.fence()) };
        }
    }
}

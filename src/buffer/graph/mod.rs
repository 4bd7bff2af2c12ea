//! A captured graph that owns what it uses.

mod capture;
mod replay;
mod temporaries;

use std::{
    fmt,
    panic::{self, AssertUnwindSafe},
    sync::Arc,
};

pub(crate) use capture::Capture;
use cudarc::driver::CudaStream;
use replay::Replayable;
pub(super) use temporaries::Temporaries;

use super::order::Home;
use crate::{
    alloc::pool::release_pending,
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
    /// No other thread is queueing work on `stream` as the capture begins, since that could be captured. A buffer that
    /// is made in `work` is not read before the first launch, nor at all if the capture fails.
    ///
    /// # Errors
    /// Those of `work`, [`Error::Capturing`] if the stream or this thread already captures, or
    /// [`Error::Driver`] if a call spoilt the capture, as the use of a `CudaSlice` does unless cudarc's event tracking
    /// is off. [`Error::Unsupported`] for the default stream. The capture has then ended, as it has after a panic in
    /// `work`.
    pub unsafe fn capture<T, E: From<Error>>(
        stream: &Arc<CudaStream>,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<(Self, T), E> {
        let capture = Capture::begin(Home::new(stream)?)?;
        let outcome = panic::catch_unwind(AssertUnwindSafe(work));
        let graph = driver::refuse_inherited().and_then(|()| capture.end());
        // A pool that was dropped meanwhile could not ask about the stream.
        release_pending();
        let outcome = outcome.unwrap_or_else(|panic| panic::resume_unwind(panic));
        // Whatever `work` reports of a spoilt capture, this error says what to do.
        let graph = graph.inspect_err(|_| driver::forget_capture_error(stream))?;
        Ok((Self(graph), outcome?))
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
    /// - [`Error::Capturing`] while its stream or this thread captures, or cudarc captures on a buffer's home.
    /// - [`Error::PerThreadStream`] if it was captured on another thread's per-thread stream.
    /// - [`Error::Driver`].
    pub fn launch(&mut self) -> Result<()> {
        // SAFETY: the promise that was made to `capture`.
        unsafe { self.0.launch() }
    }

    /// The stream that it was captured on, and runs on.
    pub fn stream(&self) -> &Arc<CudaStream> {
        self.0.origin.cudarc()
    }
}

static_assertions::assert_impl_all!(Graph: Send, Sync);

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Graph").field(&self.stream().cu_stream()).finish()
    }
}

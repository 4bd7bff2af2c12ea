//! A launch that cudarc is building, as one of its arguments needs to see it.
//!
//! cudarc orders its own `CudaSlice` by private fields of `LaunchArgs`: the stream, and the events to record after the
//! kernel. `PushKernelArg` shows an argument neither. So they are reached through a copy of that struct, whose layout is
//! checked once before any field is trusted.

use std::{
    ffi::c_void,
    mem::MaybeUninit,
    ptr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
};

use cudarc::driver::{
    CudaContext, CudaEvent, CudaFunction, CudaStream, LaunchArgs, PushKernelArg, sys::CUevent_flags,
};

use super::{GuardEvent, TOO_NEW};
use crate::sys::driver;

/// CUDA refuses to make an event with only this flag. cudarc makes its timing event before it launches.
const IMPOSSIBLE_TIMING: CUevent_flags = CUevent_flags::CU_EVENT_INTERPROCESS;

/// cudarc's `LaunchArgs`, field for field.
pub(crate) struct Launch<'a> {
    stream: &'a CudaStream,
    function: &'a CudaFunction,
    waits: Vec<&'a CudaEvent>,
    records: Vec<&'a CudaEvent>,
    arguments: Vec<*mut c_void>,
    timing: Option<CUevent_flags>,
}

const _: () = assert!(
    size_of::<Launch>() == size_of::<LaunchArgs>() && align_of::<Launch>() == align_of::<LaunchArgs>(),
    "{}",
    TOO_NEW
);

impl<'a> Launch<'a> {
    /// # Panics
    /// If cudarc lays its builder out in another way.
    #[inline]
    pub(crate) fn of<'b>(builder: &'b mut LaunchArgs<'a>) -> &'b mut Self {
        static IS_CHECKED: AtomicBool = AtomicBool::new(false);
        if !IS_CHECKED.load(Relaxed) {
            assert!(is_laid_out_alike(builder), "{}", TOO_NEW);
            IS_CHECKED.store(true, Relaxed);
        }
        // SAFETY: both structs have the same fields in the same places.
        unsafe { &mut *ptr::from_mut(builder).cast() }
    }

    pub(crate) fn stream(&self) -> &'a CudaStream {
        self.stream
    }

    /// Has cudarc record `end`, of the stream's context, after the kernel. It does so even with event tracking off.
    pub(crate) fn record_after(&mut self, end: &'a GuardEvent) {
        self.records.push(end.cudarc());
    }

    pub(crate) fn is_refused(&self) -> bool {
        self.timing == Some(IMPOSSIBLE_TIMING) || self.stream.context().cu_ctx().is_null()
    }

    /// Makes the launch fail, and run nothing. An error that was left in the stream's own context would not do, since
    /// any thread's call can take that.
    pub(crate) fn refuse(&mut self) {
        // Any of the three stops it. The error names the refusal best, but a second try finds it gone. The caller can
        // replace the timing. And with no context current, the driver launches nothing.
        self.timing = Some(IMPOSSIBLE_TIMING);
        self.stream = stream_of_no_context(self.stream.context()).unwrap_or(self.stream);
        driver::fail_next_call(self.stream);
    }
}

/// Only refused launches use it, so only they take its error.
fn stream_of_no_context(any: &CudaContext) -> Option<&'static CudaStream> {
    static STREAM: OnceLock<Option<Arc<CudaStream>>> = OnceLock::new();
    driver::refuse_inherited().ok()?;
    // SAFETY: the device exists. cudarc binds the null context, which only unbinds, and never destroys it.
    let make = || unsafe { CudaContext::from_raw_context(any.ordinal(), any.cu_device(), ptr::null_mut()) };
    // Binding would take this thread's context from it.
    let on_another_thread =
        || thread::scope(|scope| thread::Builder::new().spawn_scoped(scope, make).ok()?.join().ok());
    STREAM.get_or_init(|| Some(on_another_thread()?.ok()?.default_stream())).as_deref()
}

/// Builds a launch with known contents, and looks for them where [`Launch`] has them.
#[cold]
fn is_laid_out_alike(builder: &LaunchArgs<'_>) -> bool {
    let (stream, function) = (MaybeUninit::<CudaStream>::zeroed(), MaybeUninit::<CudaFunction>::zeroed());
    // SAFETY: cudarc only stores the two references, and this builder is neither launched nor printed.
    let mut probe = unsafe { stream.assume_init_ref().launch_builder(function.assume_init_ref()) };
    probe.arg(&0u8).record_kernel_launch(IMPOSSIBLE_TIMING);
    let copy = ptr::from_ref(&probe).cast::<Launch<'_>>();
    // SAFETY: the sizes are equal, and no pointer is followed. Each read comes only once those before it have matched.
    let has_its_fields = unsafe {
        (&raw const (*copy).stream).cast::<*const CudaStream>().read() == stream.as_ptr()
            && (&raw const (*copy).function).cast::<*const CudaFunction>().read() == function.as_ptr()
            && [&(*copy).waits, &(*copy).records].map(Vec::len) == [0, 0]
            && (*copy).arguments.len() == 1
            && (*copy).timing == Some(IMPOSSIBLE_TIMING)
    };
    // The two lists of events have one type, so they lie in the order of their declaration.
    has_its_fields
        && format!("{builder:?}").split_once(" waits: [").is_some_and(|it| it.1.contains(" records: ["))
}

//! A CUDA context that is used and dropped without disturbing the calling thread.

use std::{marker::PhantomData, mem::ManuallyDrop, ptr, sync::Arc};

use cudarc::driver::{CudaContext, sys};

use super::{call, describe, library};
use crate::error::{Error, Result};

/// A device attribute that the crate asks about, with its number in `cuda.h`.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Feature {
    Multiprocessors = 16,
    ComputeMajor = 75,
    ComputeMinor = 76,
    ManagedMemory = 83,
    HostNativeAtomics = 86,
    ConcurrentManagedAccess = 89,
    HostRegister = 99,
    VirtualMemory = 102,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Context(ManuallyDrop<Arc<CudaContext>>);

impl Context {
    /// The primary context of GPU `ordinal`.
    pub(crate) fn primary(ordinal: usize) -> Result<Self> {
        let count = library::start()?;
        if ordinal >= count {
            return Err(Error::NoSuchDevice { ordinal, count });
        }
        let context = CudaContext::new(ordinal);
        context.map(Self::new).map_err(|error| describe("cuDevicePrimaryCtxRetain", error))
    }

    pub(crate) fn new(context: Arc<CudaContext>) -> Self {
        Self(ManuallyDrop::new(context))
    }

    pub(crate) fn cudarc(&self) -> &Arc<CudaContext> {
        &self.0
    }

    /// Makes the context current until the guard drops, and allows calls that another thread's
    /// graph capture would forbid. cudarc's `bind_to_thread` would leave the context current, and
    /// swallow errors that other code recorded.
    pub(crate) fn enter(&self) -> Result<Entered<'_>> {
        // SAFETY: `self` keeps the context alive, and the guard pops it on this thread.
        unsafe { call!(cuCtxPushCurrent_v2(self.0.cu_ctx())) }?;
        let mut capture_mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a valid mode, which is the call's only way to fail.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut capture_mode) };
        Ok(Entered { capture_mode, on_this_thread: PhantomData })
    }

    /// The attribute's value, or 0 where the driver does not know it.
    pub(crate) fn feature(&self, feature: Feature) -> u32 {
        type Query = unsafe extern "C" fn(*mut i32, i32, sys::CUdevice) -> u32;
        let mut value = 0;
        // SAFETY: that is the function's type, with plain numbers for the enums, whose names differ
        // between cudarc's bindings. The out-pointer is to a local.
        unsafe {
            if let Some(query) = library::symbol::<Query>("cuDeviceGetAttribute") {
                query(&mut value, feature as i32, self.0.cu_device());
            }
        }
        value as u32
    }

    /// The card's free and total bytes.
    pub(crate) fn memory(&self) -> Result<(usize, usize)> {
        let _entered = self.enter()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the out-pointers are to locals.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok((free, total))
    }

    /// Waits for all work in the context.
    pub(crate) fn synchronize(&self) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: a context is current.
        unsafe { call!(cuCtxSynchronize()) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let context = unsafe { ManuallyDrop::take(&mut self.0) };
        if let Some(last) = Arc::into_inner(context) {
            keeping_current_context(last.cu_ctx() as usize, || drop(last));
        }
    }
}

/// Runs `action`, which may bind the context whose handle is `bound`, as cudarc's calls and drops
/// do, and then gives the thread its own context back.
fn keeping_current_context<T>(bound: usize, action: impl FnOnce() -> T) -> T {
    let mut before = ptr::null_mut();
    // SAFETY: the out-pointer is to a local.
    let known = unsafe { call!(cuCtxGetCurrent(&mut before)) }.is_ok();
    let result = action();
    // `action` may have destroyed `bound`, which then must not be made current again.
    if known && before as usize != bound {
        // SAFETY: `before` is null or was current a moment ago, and `action` left it alone.
        unsafe { sys::cuCtxSetCurrent(before) };
    }
    result
}

/// Proof that a context is current on this thread.
#[derive(Debug)]
pub(crate) struct Entered<'a> {
    capture_mode: sys::CUstreamCaptureMode,
    on_this_thread: PhantomData<*const &'a Context>,
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        // SAFETY: this undoes `enter`, on the same thread, and the pointers are to live values.
        unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&mut self.capture_mode);
            sys::cuCtxPopCurrent_v2(&mut ptr::null_mut());
        }
    }
}

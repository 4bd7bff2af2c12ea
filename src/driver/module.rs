//! Kernels that the crate embeds as PTX.

use std::{
    ffi::{CStr, c_void},
    ptr::{self, null_mut},
    sync::{Mutex, PoisonError},
};

use cudarc::driver::sys;

use super::{Context, call, stream::StreamRef};
use crate::error::Result;

/// PTX that the driver loads once into each context that asks, and frees with that context. It is never
/// unloaded, which would wait for the device.
#[derive(Debug)]
pub(crate) struct EmbeddedPtx {
    text: &'static CStr,
    /// Its `CUlibrary`, or 0 before the first use.
    library: Mutex<usize>,
}

impl EmbeddedPtx {
    /// `text` ends with its only NUL.
    pub(crate) const fn new(text: &'static str) -> Self {
        let Ok(text) = CStr::from_bytes_with_nul(text.as_bytes()) else { panic!("it is not a C string") };
        Self { text, library: Mutex::new(0) }
    }

    /// The first call for a context may wait for that context's kernels.
    pub(crate) fn load<'a>(&self, context: &'a Context) -> Result<Module<'a>> {
        let _entered = context.enter()?;
        let mut library = self.library.lock().unwrap_or_else(PoisonError::into_inner);
        if *library == 0 {
            let (mut loaded, text) = (null_mut(), self.text.as_ptr().cast());
            // SAFETY: the text is a C string that lives for ever, both lists of options are empty, and the
            // out-pointer is to a local.
            unsafe {
                call!(cuLibraryLoadData(
                    &mut loaded,
                    text,
                    null_mut(),
                    null_mut(),
                    0,
                    null_mut(),
                    null_mut(),
                    0
                ))
            }?;
            *library = loaded.expose_provenance();
        }
        let (handle, mut raw) = (ptr::with_exposed_provenance_mut(*library), null_mut());
        drop(library);
        // SAFETY: the library is never unloaded, and the out-pointer is to a local.
        unsafe { call!(cuLibraryGetModule(&mut raw, handle)) }?;
        Ok(Module { context, raw })
    }
}

/// An [`EmbeddedPtx`] in one context.
#[derive(Debug)]
pub(crate) struct Module<'a> {
    context: &'a Context,
    raw: sys::CUmodule,
}

impl Module<'_> {
    /// Even a driver that loads lazily has loaded the kernel after this, so no launch waits for that.
    pub(crate) fn kernel(&self, name: &CStr) -> Result<Kernel> {
        let _entered = self.context.enter()?;
        let mut raw = null_mut();
        // SAFETY: the module lives as long as the context, and the out-pointer is to a local.
        unsafe { call!(cuModuleGetFunction(&mut raw, self.raw, name.as_ptr())) }?;
        Ok(Kernel(raw))
    }

    /// The address and the size of a `__device__` variable.
    pub(crate) fn variable(&self, name: &CStr) -> Result<(u64, usize)> {
        let _entered = self.context.enter()?;
        let (mut address, mut bytes) = (0, 0);
        // SAFETY: the module lives as long as the context, and the out-pointers are to locals.
        unsafe { call!(cuModuleGetGlobal_v2(&mut address, &mut bytes, self.raw, name.as_ptr())) }?;
        Ok((address, bytes))
    }
}

/// A kernel of a [`Module`]. It is valid for as long as the module's context.
#[derive(Debug)]
pub(crate) struct Kernel(sys::CUfunction);

// SAFETY: the driver lets any thread launch a kernel.
unsafe impl Send for Kernel {}
// SAFETY: as above, and nothing changes it.
unsafe impl Sync for Kernel {}

impl Kernel {
    /// # Safety
    /// The stream is of the module's context, the kernel's parameters are `N` words of 64 bits, and it is
    /// sound to run with these.
    pub(crate) unsafe fn launch<const N: usize>(
        &self,
        stream: StreamRef<'_>,
        blocks: u32,
        threads: u32,
        mut arguments: [u64; N],
    ) -> Result<()> {
        let _entered = stream.context().enter()?;
        let mut pointers = arguments.each_mut().map(|argument| ptr::from_mut(argument).cast::<c_void>());
        let (pointers, extra) = (pointers.as_mut_ptr(), null_mut());
        // SAFETY: the caller's promise. The driver copies the arguments before it returns.
        unsafe {
            call!(cuLaunchKernel(self.0, blocks, 1, 1, threads, 1, 1, 0, stream.raw(), pointers, extra))
        }
    }
}

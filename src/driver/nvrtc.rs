//! The run-time compiler.

use std::{
    ffi::{CString, c_char},
    ptr,
    sync::OnceLock,
};

use cudarc::{driver::sys::CUDA_VERSION, nvrtc::sys};
use libloading::Library;

use super::library::open_first;
use crate::{Error, Result};

/// Fails where cudarc would panic. The names are among those that cudarc tries.
fn load() -> Result<()> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    let major = CUDA_VERSION / 1000;
    let names = if cfg!(windows) {
        vec![format!("nvrtc64_{major}0_0.dll")]
    } else {
        vec!["libnvrtc.so".into(), format!("libnvrtc.so.{major}"), "libnvrtc.so.12".into()]
    };
    LIBRARY.get_or_init(|| open_first(&names)).as_ref().map(drop).ok_or(Error::NoCompiler { major })
}

fn check(status: sys::nvrtcResult) -> Result<()> {
    status.result().map_err(|error| Error::Compile { log: format!("NVRTC failed with {:?}", error.0) })
}

fn c_strings<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Vec<CString>> {
    let texts = texts.into_iter().map(CString::new).collect::<Result<_, _>>();
    texts.map_err(|error| Error::Compile {
        log: format!("the source or an option has a NUL byte at offset {}", error.nul_position()),
    })
}

fn pointers(texts: &[CString]) -> Vec<*const c_char> {
    texts.iter().map(|text| text.as_ptr()).collect()
}

/// The architectures that this NVRTC knows, as 10 × major + minor.
pub(crate) fn architectures() -> Result<Vec<u32>> {
    load()?;
    let mut count = 0;
    // SAFETY: the out-pointer is to a local.
    check(unsafe { sys::nvrtcGetNumSupportedArchs(&mut count) })?;
    let mut architectures = vec![0u32; count as usize];
    // SAFETY: the vector has the length that NVRTC asked for.
    check(unsafe { sys::nvrtcGetSupportedArchs(architectures.as_mut_ptr().cast()) })?;
    Ok(architectures)
}

type SizeOf = unsafe fn(sys::nvrtcProgram, *mut usize) -> sys::nvrtcResult;
type BytesOf = unsafe fn(sys::nvrtcProgram, *mut c_char) -> sys::nvrtcResult;

struct Program(sys::nvrtcProgram);

impl Program {
    /// # Safety
    /// `size` measures what `bytes` writes.
    unsafe fn output(&self, size: SizeOf, bytes: BytesOf) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the program is live, and the out-pointer is to a local.
        check(unsafe { size(self.0, &mut len) })?;
        let mut output = vec![0u8; len];
        if len > 0 {
            // SAFETY: the vector has the length that NVRTC asked for.
            check(unsafe { bytes(self.0, output.as_mut_ptr().cast()) })?;
        }
        Ok(output)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is live, and not used again.
        unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

/// Compiles `source` to a cubin, or to NUL-terminated PTX if the options name a virtual
/// architecture. `headers` are pairs of a name and a text.
pub(crate) fn compile(source: &str, headers: &[(&str, &str)], options: &[String]) -> Result<Vec<u8>> {
    let source = c_strings([source])?;
    let names = c_strings(headers.iter().map(|header| header.0))?;
    let texts = c_strings(headers.iter().map(|header| header.1))?;
    let options = c_strings(options.iter().map(String::as_str))?;
    load()?;

    let mut handle = ptr::null_mut();
    // SAFETY: the strings and both lists, of the stated length, outlive the call.
    check(unsafe {
        sys::nvrtcCreateProgram(
            &mut handle,
            source[0].as_ptr(),
            c"kernel.cu".as_ptr(),
            headers.len() as i32,
            pointers(&texts).as_ptr(),
            pointers(&names).as_ptr(),
        )
    })?;
    let program = Program(handle);
    // SAFETY: the list, of the stated length, outlives the call, and each output is fetched with
    // its own size.
    unsafe {
        let status = sys::nvrtcCompileProgram(handle, options.len() as i32, pointers(&options).as_ptr());
        if let Err(failure) = check(status) {
            let log = program.output(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog)?;
            let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
            return Err(if log.is_empty() { failure } else { Error::Compile { log } });
        }
        let cubin = program.output(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN)?;
        let image =
            if cubin.is_empty() { program.output(sys::nvrtcGetPTXSize, sys::nvrtcGetPTX)? } else { cubin };
        // The driver takes an image without its length, so it would read past the end of an empty one.
        if image.len() <= 1 {
            let log = "the options give neither a cubin nor PTX; leave out -dlto and --optix-ir".into();
            return Err(Error::Compile { log });
        }
        Ok(image)
    }
}

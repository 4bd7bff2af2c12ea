//! Finds the driver before cudarc looks for it, because cudarc panics where it is missing.

use std::sync::OnceLock;

use libloading::Library;

use super::call;
use crate::{Error, Result};

/// The oldest driver that has every symbol that is called without asking [`symbol`] first.
const OLDEST_DRIVER: i32 = 12_000;

/// Opens the first of `names` that the system's loader finds.
pub(super) fn open_first(names: &[impl AsRef<str>]) -> Option<Library> {
    // SAFETY: the names are NVIDIA's libraries, whose initialisers ask nothing of the caller.
    names.iter().find_map(|name| unsafe { Library::new(name.as_ref()) }.ok())
}

/// The driver's library. Once this has succeeded, cudarc finds it too.
pub(super) fn load() -> Result<&'static Library> {
    const NAMES: &[&str] = if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    let library = LIBRARY.get_or_init(|| open_first(NAMES)).as_ref();
    library.ok_or_else(|| Error::NoDriver { reason: format!("{} was not found", NAMES.join(" or ")) })
}

/// Starts the driver and counts the GPUs.
pub(super) fn start() -> Result<usize> {
    load()?;
    let (mut version, mut count) = (0, 0);
    // SAFETY: the library is present, and the out-pointers are to locals.
    unsafe {
        call!(cuInit(0)).map_err(|error| Error::NoDriver { reason: error.to_string() })?;
        call!(cuDriverGetVersion(&mut version))?;
        call!(cuDeviceGetCount(&mut count))?;
    }
    if version < OLDEST_DRIVER {
        let reason = format!("it serves CUDA {}, and {} is needed", version / 1000, OLDEST_DRIVER / 1000);
        return Err(Error::NoDriver { reason });
    }
    Ok(count as usize)
}

/// A driver function that only some drivers, or only some of cudarc's bindings, have.
///
/// # Safety
/// `F` is that function's pointer type.
pub(super) unsafe fn symbol<F: Copy>(name: &str) -> Option<F> {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    unsafe { load().ok()?.get::<F>(name) }.ok().map(|symbol| *symbol)
}

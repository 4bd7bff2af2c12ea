//! The operating system's memory calls. Addresses are plain numbers with exposed provenance.

mod fork;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

pub(crate) use fork::{PerProcess, Process};
#[cfg(target_os = "linux")]
pub(crate) use linux::*;
#[cfg(unix)]
pub(crate) use unix::*;
#[cfg(windows)]
pub(crate) use windows::*;

use crate::error::Error;

/// Memory is taken in whole multiples of this, and aligned to it: a huge page, and a GPU's page.
pub(crate) const GRANULE: usize = 2 << 20;

/// The error for the call that has just failed on this thread.
fn refused(call: &'static str, bytes: usize) -> Error {
    Error::System { call, bytes, reason: std::io::Error::last_os_error().to_string() }
}

/// Other Unix systems have no CUDA, and run only the host device.
#[cfg(all(unix, not(target_os = "linux")))]
mod other_unix {
    pub(crate) fn free_ram() -> usize {
        super::total_ram() / 2
    }

    pub(crate) fn can_fence_all_threads() -> bool {
        false
    }

    pub(crate) fn fence_all_threads() -> bool {
        false
    }
}
#[cfg(all(unix, not(target_os = "linux")))]
pub(crate) use other_unix::*;

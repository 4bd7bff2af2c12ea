//! Buffers that other libraries and other processes use.

#[cfg(feature = "dlpack")]
mod dlpack;
#[cfg(target_os = "linux")]
pub mod processes;

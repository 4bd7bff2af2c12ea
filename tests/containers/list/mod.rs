//! Lists that many threads append to, and gathering them, through the public API.

mod appending;
mod bad_lists;
mod gathering;
#[cfg(target_os = "linux")]
mod mock_driver;
mod rig;
mod rust_kernels;
mod search;
mod streams;

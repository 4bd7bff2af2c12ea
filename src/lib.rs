#![doc = include_str!("../README.md")]
#![cfg_attr(feature = "nightly", feature(allocator_api))]

// The layers, each depending only on those before it.
mod error;

mod buddy;

mod driver;

mod device;

mod source;

mod pool;

mod allocators;

mod handoff;

mod kernel;

mod plan;

pub use allocators::*;
pub use device::{Capabilities, Device};
pub use error::{Error, Result};
pub use handoff::*;
pub use kernel::*;
pub use plan::*;
pub use {allocator_api2, bytemuck, cudarc, hashbrown};

/// Collections that take an allocator, on stable Rust.
pub mod collections {
    pub use allocator_api2::{boxed::Box, vec::Vec};
    pub use hashbrown::{HashMap, HashSet};
}

#[cfg(not(target_pointer_width = "64"))]
compile_error!("CUDA needs a 64-bit target");

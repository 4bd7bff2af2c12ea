#![doc = include_str!("../README.md")]
#![cfg_attr(feature = "nightly", feature(allocator_api))]

// The layers, each depending only on those before it. `tests/layers.rs` holds them to that.
mod error;

mod os;

mod driver;

mod device;

mod budget;

mod buddy;

mod memory;

mod order;

mod pool;

mod allocators;

mod handoff;

mod heap;

mod compile;

mod plan;

pub use allocators::{Builder, CudaAlloc, DeviceArenaAlloc, ManagedAlloc, PinnedAlloc, Prefetch};
pub use compile::{CompileOptions, compile, compile_with, write_headers};
pub use device::{Capabilities, Device};
pub use driver::memory::Location;
pub use error::{Error, Result};
pub use handoff::{
    DeviceArray, DeviceHashMap, DeviceHashState, DeviceHasher, DeviceKey, DeviceView, DeviceViewMut,
    IntoDevice, OnDevice, Refused, Shards, Shared, ZeroCopyAlloc,
};
pub use heap::{ClassStats, HeapStats, Jagged, KernelHeap, KernelVector, RawHeap};
pub use memory::Backing;
pub use plan::{LaunchPlan, LaunchPlanBuilder};
pub use pool::{MemoryRange, RangeState, Snapshot, Stats};
pub use {allocator_api2, bytemuck, cudarc, hashbrown};

/// Collections that take an allocator, on stable Rust.
pub mod collections {
    pub use allocator_api2::{boxed::Box, vec::Vec};
    pub use hashbrown::{HashMap, HashSet};
}

/// The models that the fuzz targets run.
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing {
    pub use crate::{buddy::model::run as buddy, pool::testing::model::run as pool};
}

#[cfg(doctest)]
#[doc = include_str!("../docs/memory.md")]
struct MemoryManual;

#[cfg(not(target_pointer_width = "64"))]
compile_error!("CUDA needs a 64-bit target");

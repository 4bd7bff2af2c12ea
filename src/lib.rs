#![doc = include_str!("front_page.md")]
// The picture is written into the page, since rustdoc copies no file beside it.
#![doc = concat!("\n<div style=\"overflow-x: auto\">\n", include_str!("../docs/memory_map.svg"), "</div>")]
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

mod containers;

mod compile;

mod plan;

pub mod ext;

pub use allocators::{Builder, CudaAlloc, DeviceArenaAlloc, ManagedAlloc, PinnedAlloc, Prefetch};
pub use compile::{CompileOptions, compile, compile_with, write_headers};
pub use containers::{DeviceJagged, Gather, KernelList, KernelSet, KernelTable, RawTable};
pub use device::{Capabilities, Device};
pub use driver::memory::Location;
pub use error::{Error, Result};
#[cfg(target_os = "linux")]
pub use handoff::ExportedBuffer;
#[doc(hidden)]
pub use handoff::FieldVisitor;
pub use handoff::{
    Completion, DeviceArray, DeviceHashMap, DeviceHashState, DeviceHasher, DeviceKey, DeviceView,
    DeviceViewMut, Graph, IntoDevice, Nestable, Nested, OnDevice, Refused, Shards, Shared, ZeroCopyAlloc,
};
#[cfg(feature = "dlpack")]
pub use handoff::{DlpackElement, DlpackTensor};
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

/// Zero-sized handles to one pool of each kind for the whole process.
///
/// They implement `Default`, so maps and sets in them do too, and can be collected into. A pool is chosen
/// once and lasts until the process ends:
///
/// | The program | The pool |
/// |---|---|
/// | calls `install` before any use | the one that it gives, on any [`Device`] and with any options |
/// | installs none | made at the first use, on GPU 0 and with the default limit |
/// | installs none, and that fails | refuses every allocation with that error; it never falls back to the host |
///
/// Allocating is a use, and so is asking about the pool. Making or dropping an empty collection is not.
///
/// ```
/// use cuda_allocator::{Device, DeviceHashMap, PinnedAlloc, global::Pinned};
///
/// // `Device::auto` chooses host memory where there is no GPU.
/// Pinned::install(PinnedAlloc::builder(&Device::auto()).limit(64 << 20).build()?)?;
///
/// let squares: DeviceHashMap<u32, u32, Pinned> = (0..100).map(|n| (n, n * n)).collect();
/// assert_eq!(Pinned.stats().in_use, squares.allocation_size());
/// # Ok::<(), cuda_allocator::Error>(())
/// ```
pub mod global {
    pub use crate::allocators::global::{Arena, Managed, Pinned};
}

/// The models that the fuzz targets run.
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing {
    pub use crate::{buddy::model::run as buddy, pool::testing::model::run as pool};
}

#[cfg(doctest)]
mod doc_tests;

#[cfg(test)]
#[path = "../tests/support/seeded.rs"]
mod seeded;

#[cfg(not(target_pointer_width = "64"))]
compile_error!("CUDA needs a 64-bit target");

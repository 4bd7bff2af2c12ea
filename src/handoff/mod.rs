//! Hands collections to the GPU and back. A collection is with one of them, and its type says which.

mod admission;
mod arguments;
mod arrays;
mod cast;
mod collection;
mod completion;
mod container_access;
mod copies;
mod cudarc_traits;
#[cfg(feature = "dlpack")]
mod dlpack;
mod graph;
mod growth;
mod idle_ram;
mod loan;
mod making;
mod map;
mod nested;
mod on_device;
mod partition;
mod prefetch;
#[cfg(target_os = "linux")]
mod processes;
mod remains;
mod shards;
mod splitting;
mod staging;
mod stationary;
mod storage;
mod transfer;
mod view;

pub(crate) use collection::{Collection, Extent};
pub use collection::{DeviceArray, IntoDevice, Refused, ZeroCopyAlloc};
pub use completion::Completion;
#[cfg(feature = "dlpack")]
pub use dlpack::{DlpackElement, DlpackTensor};
pub use graph::Graph;
pub use map::{DeviceHashMap, DeviceHashState, DeviceHasher, DeviceKey};
pub(crate) use map::{empty_map, mix};
pub use nested::{FieldVisitor, Nestable, Nested};
pub use on_device::OnDevice;
#[cfg(target_os = "linux")]
pub use processes::ExportedBuffer;
pub use shards::{Shards, Shared};
pub use view::{DeviceView, DeviceViewMut};

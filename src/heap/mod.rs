//! The heap that kernels allocate from.

pub(crate) mod compile;
mod format;
mod growing;
mod inspect;
mod kernel_heap;
mod layout;
mod link;
mod memory;
mod streams;

pub(crate) use inspect::Kernels;
pub use inspect::{
    results::{Jagged, KernelVector},
    stats::{ClassStats, HeapStats},
};
pub use kernel_heap::{KernelHeap, RawHeap};

#![doc = include_str!("../README.md")]
#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(alloc_error_handler, asm_experimental_arch))]
#![cfg_attr(target_arch = "nvptx64", feature(allow_internal_unstable), allow(internal_features))]
#![cfg_attr(unstable_allocator, feature(allocator_api))]

extern crate alloc;

mod blocks;
mod calls;
mod cells;
mod entry;
mod grid;
mod heap;
mod key;
mod list;
mod local;
#[cfg(target_arch = "nvptx64")]
mod report;
mod slice;
mod table;
mod vector;

pub use allocator_api2::{self, alloc::Allocator};
pub use bytemuck;
pub use grid::{grid_stride, thread_count, thread_index};
pub use hashbrown;
pub use heap::{GlobalHeap, Heap};
pub use list::List;
pub use local::Local;
pub use slice::Slice;
pub use table::{AtomicValue, Insertion, Set, Table};
pub use vector::Vector;

/// Collections that take an allocator. They are the types that the host's crate has under this name.
pub mod collections {
    pub use allocator_api2::{boxed::Box, vec::Vec};
    pub use hashbrown::{HashMap, HashSet};
}

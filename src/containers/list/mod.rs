//! Lists that kernels leave in a heap, and gathering them into offsets and values.

mod gather;
mod jagged;
mod kernel_list;

pub use gather::Gather;
pub use jagged::DeviceJagged;
pub use kernel_list::KernelList;

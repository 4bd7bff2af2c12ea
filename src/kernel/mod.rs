//! The heap that kernels allocate from, and compiling those kernels.

mod census;
mod compile;
mod headers;
mod heap;
mod layout;
mod memory;
mod results;

pub use census::{ClassStats, HeapStats};
pub use compile::{CompileOptions, compile, compile_with};
pub use headers::write_headers;
pub use heap::KernelHeap;
pub use results::{Jagged, KernelVector};

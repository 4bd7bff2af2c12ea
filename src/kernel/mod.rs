//! The heap that kernels allocate from, and compiling those kernels.

mod compile;
mod headers;

pub use compile::{CompileOptions, compile, compile_with};
pub use headers::write_headers;

#![doc = include_str!("../README.md")]

mod advice;
mod artifacts;
mod builder;
mod cargo;
mod error;
mod flags;
mod inputs;
mod lines;
mod orderings;
mod remainders;
mod toolchain;

pub use builder::Builder;
pub use error::{Error, Result};

/// Compiles the calling package's library for the GPU, with the features that are on, into
/// `$OUT_DIR/kernels.ptx`. Call it from a build script.
///
/// The GPU's build runs that script too, and there this compiles nothing. On failure it prints the cause and
/// ends the process, and so the build. [`Builder::build`] returns the error instead.
pub fn kernels() {
    if let Err(error) = Builder::new().build() {
        eprintln!("error: {error}");
        std::process::exit(1);
    }
}

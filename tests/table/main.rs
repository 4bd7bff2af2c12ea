//! `KernelTable` on a GPU. Run with `cargo test --release --test table -- --ignored --test-threads=1`.

#[macro_use]
mod rig;

mod floats;
mod host;
mod races;
mod subtotals;
mod threads;
#[path = "../../examples/rust_kernels/toolchain.rs"]
mod toolchain;

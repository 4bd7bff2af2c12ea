//! The debug mode: each test plants a bug and sees it found, or sees a right program pass.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod heap;
mod holders;
#[cfg(target_os = "linux")]
mod mock_driver;
mod sanitizer;

use cuda_allocator::cudarc::driver::LaunchConfig;

const KERNELS: &str = include_str!("kernels.cu");

fn grid(blocks: u32, threads: u32) -> LaunchConfig {
    LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (threads, 1, 1), shared_mem_bytes: 0 }
}

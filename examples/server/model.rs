//! The model's sizes and kernels, and the same model on the CPU.

use cuda_allocator::{
    Device, Result, compile,
    cudarc::driver::{CudaFunction, LaunchConfig},
};

/// The elements in one row of a request's cache, which gains a row for each token.
pub const WIDTH: usize = 4096;
pub const ROWS_PER_PAGE: usize = 64;
pub const PAGE_LEN: usize = ROWS_PER_PAGE * WIDTH;
pub const VOCABULARY: u32 = 50_000;

/// The first slot of a request's pages, its position, and its latest token.
pub type Job = [u32; 3];

pub struct Kernels {
    pub embed: CudaFunction,
    pub append: CudaFunction,
    pub attend: CudaFunction,
}

impl Kernels {
    pub fn load(device: &Device) -> Result<Self> {
        let module = compile(device, include_str!("model.cu"))?;
        let load = |name| module.load_function(name);
        Ok(Self { embed: load("embed")?, append: load("append")?, attend: load("attend")? })
    }
}

pub fn blocks(count: usize) -> LaunchConfig {
    LaunchConfig { grid_dim: (count as u32, 1, 1), block_dim: (512, 1, 1), shared_mem_bytes: 0 }
}

/// The prompt, and then `len` more tokens.
pub fn decode_on_the_cpu(prompt: u32, len: usize) -> Vec<u32> {
    let (mix, width) = (|x: u32| (x ^ (x >> 15)).wrapping_mul(2_654_435_761), WIDTH as u32);
    let mut tokens = vec![prompt];
    for position in 0..len {
        let column = tokens[position] % width;
        let scores =
            tokens.iter().zip(0..).map(|(token, row)| mix(mix(token * width + column).wrapping_add(row)));
        tokens.push(scores.fold(0, u32::wrapping_add) % VOCABULARY);
    }
    tokens
}

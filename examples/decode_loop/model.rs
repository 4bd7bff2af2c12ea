//! The model's sizes and kernels, and the same model on the CPU.

use cuda_allocator::{
    Device, Result, compile,
    cudarc::driver::{CudaFunction, LaunchConfig},
};

pub const STEPS: u32 = 1024;
/// The elements in one row of the cache, which gains a row at each step.
pub const WIDTH: u32 = 4096;
pub const VOCABULARY: u32 = 50_000;
pub const FIRST_TOKEN: u32 = 1;

pub struct Kernels {
    pub embed: CudaFunction,
    pub append: CudaFunction,
    pub project: CudaFunction,
    pub score: CudaFunction,
    pub weigh: CudaFunction,
    pub sample: CudaFunction,
}

impl Kernels {
    pub fn load(device: &Device) -> Result<Self> {
        let module = compile(device, include_str!("decode.cu"))?;
        Ok(Self {
            embed: module.load_function("embed")?,
            append: module.load_function("append")?,
            project: module.load_function("project")?,
            score: module.load_function("score")?,
            weigh: module.load_function("weigh")?,
            sample: module.load_function("sample")?,
        })
    }
}

pub fn blocks(count: u32) -> LaunchConfig {
    LaunchConfig { grid_dim: (count, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 }
}

pub fn decode_on_the_cpu() -> Vec<u32> {
    let mix = |x: u32| (x ^ (x >> 15)).wrapping_mul(2_654_435_761);
    let (mut cache, mut token) = (Vec::<Vec<u32>>::new(), FIRST_TOKEN);
    let step = |_| {
        let hidden: Vec<u32> = (0..WIDTH).map(|i| mix(token * WIDTH + i)).collect();
        let query: Vec<u32> = (0..WIDTH).map(|i| mix(hidden[((i + 1) % WIDTH) as usize])).collect();
        cache.push(hidden);
        let score =
            |row: &[u32]| row.iter().zip(&query).map(|(a, b)| a.wrapping_mul(*b)).fold(0, u32::wrapping_add);
        let weights = cache.iter().zip(0..).map(|(row, index)| mix(score(row).wrapping_add(index)));
        token = weights.fold(0, u32::wrapping_add) % VOCABULARY;
        token
    };
    (0..STEPS).map(step).collect()
}

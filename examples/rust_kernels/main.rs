//! Shows how to write a kernel in Rust, build it and link it to a `KernelHeap`.
//!
//! One function in `walk.rs`, generic over `Allocator`, runs on ten million GPU threads and on the CPU.
//! `kernels/` is the GPU's crate, and `toolchain.rs` builds it when the example runs, for which it needs
//! `rust-src`.

mod toolchain;
mod walk;

use std::{error::Error, process::ExitCode, thread, time::Instant};

use cuda_allocator::{
    Device, DeviceArenaAlloc, DeviceVec, Jagged, KernelHeap, KernelVector,
    allocator_api2::alloc::{Allocator, Global},
    collections,
    cudarc::driver::{LaunchConfig, PushKernelArg},
};
use walk::{Point, loop_erased_walk};

const WALKS: usize = 10_000_000;
const BLOCK: u32 = 256;

fn on_the_gpu(ptx: String) -> Result<Jagged<Point>, Box<dyn Error>> {
    let device = Device::cuda(0)?;
    let stream = device.default_stream()?;
    let arena = DeviceArenaAlloc::new(&device)?;
    let heap = KernelHeap::new(&arena, 2 << 30)?;
    let kernel = heap.link(ptx.into())?.load_function("walks")?;

    let mut paths = DeviceVec::<KernelVector<Point>>::zeroed(arena.clone(), WALKS, &stream)?;
    let grid_dim = ((WALKS as u32).div_ceil(BLOCK), 1, 1);
    let config = LaunchConfig { grid_dim, block_dim: (BLOCK, 1, 1), shared_mem_bytes: 0 };
    let start = Instant::now();
    // SAFETY: the arguments match the kernel's, and `paths` is on this stream.
    unsafe { stream.launch_builder(&kernel).arg(&heap).arg(&mut paths).arg(&WALKS).launch(config) }?;
    // Had the kernel panicked or run out of memory, this would say so.
    heap.failures_on(&stream)?;
    println!("the GPU took {WALKS} walks in {:.1?}", start.elapsed());

    match heap.stats()?.blocks {
        blocks if blocks == WALKS as u64 => Ok(heap.read_vectors(&paths.into_host()?)?),
        blocks => Err(format!("the heap has {blocks} blocks, and not one for each path").into()),
    }
}

fn agree_with_the_cpu(paths: &Jagged<Point>) -> bool {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let agrees = |index: usize| paths.get(index) == Some(&loop_erased_walk(index as u32, Global));
    let start = Instant::now();
    let all_agree = thread::scope(|scope| {
        let share = |first: usize| scope.spawn(move || (first..WALKS).step_by(cores).all(agrees));
        let workers: Vec<_> = (0..cores).map(share).collect();
        workers.into_iter().all(|worker| worker.join().unwrap_or(false))
    });
    println!("{cores} CPU threads took them in {:.1?}", start.elapsed());
    all_agree
}

fn run() -> Result<(), Box<dyn Error>> {
    let paths = on_the_gpu(toolchain::ptx("example", "examples/rust_kernels/kernels", &[])?)?;
    if !agree_with_the_cpu(&paths) {
        return Err("the paths differ".into());
    }
    println!("all {} points of the paths are the same", paths.values.len());
    Ok(())
}

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

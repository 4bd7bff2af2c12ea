//! Shows the basics: collections in each of the three allocators, handing one to the GPU and back, and
//! `malloc`, `realloc` and `free` in a kernel.
//!
//! Ten million threads each grow a list of unknown length. Without a GPU, only the collections run, on host
//! memory.

use std::{error::Error, process::ExitCode, time::Instant};

use cuda_allocator::{
    CudaAlloc, Device, DeviceArenaAlloc, IntoDevice, KernelHeap, ManagedAlloc, PinnedAlloc,
    collections::{Box as BoxIn, HashMap, Vec},
    cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg},
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const THREADS: u32 = 10_000_000;
/// Thread `i` starts from `i % PERIOD + 1`, so that the CPU can check them all quickly.
const PERIOD: usize = 100_003;

/// What the kernel computes.
fn middle_of_path(start: u64) -> u64 {
    let next = |&x: &u64| (x != 1).then(|| if x % 2 == 1 { 3 * x + 1 } else { x / 2 });
    let path: Vec<u64> = std::iter::successors(Some(start), next).collect();
    path[path.len() / 2]
}

fn use_collections(name: &str, alloc: impl CudaAlloc) -> Result<()> {
    let mut squares = Vec::new_in(&alloc);
    squares.extend((0..1000u64).map(|x| x * x));
    let mut roots = HashMap::new_in(&alloc);
    roots.extend(squares.iter().copied().zip(0u64..));
    let root = BoxIn::new_in(roots[&1764], &alloc);
    println!("{name}: a Vec, a HashMap and a Box say that the root of 1764 is {root}");
    if *root == 42 { Ok(()) } else { Err("that is wrong".into()) }
}

struct Gpu {
    device: Device,
    kernel: CudaFunction,
    heap: KernelHeap,
    expected: Vec<u64>,
}

impl Gpu {
    fn run(&self, name: &str, alloc: impl CudaAlloc) -> Result<()> {
        let stream = self.device.default_stream()?;
        let mut numbers = Vec::new_in(alloc);
        numbers.try_reserve_exact(THREADS as usize)?;
        numbers.extend((1..=PERIOD as u64).cycle().take(THREADS as usize));

        let start = Instant::now();
        let mut numbers = numbers.into_device(&stream)?;
        let config = LaunchConfig {
            grid_dim: (THREADS.div_ceil(256), 1, 1),
            block_dim: (256, 1, 1),
            shared_mem_bytes: 0,
        };
        let mut launch = stream.launch_builder(&self.kernel);
        // SAFETY: the arguments match the kernel's, and `numbers` is on this stream.
        unsafe { launch.arg(&self.heap).arg(&mut numbers).arg(&THREADS).launch(config) }?;
        let numbers = numbers.into_host()?;
        let elapsed = start.elapsed();

        self.heap.check()?;
        if !numbers.iter().eq(self.expected.iter().cycle().take(THREADS as usize)) {
            return Err(format!("{name}: a wrong answer").into());
        }
        println!("{name}: {THREADS} threads each grew and freed a list in {elapsed:.0?}, and all are right");
        Ok(())
    }
}

fn run() -> Result<()> {
    let device = Device::cuda(0).unwrap_or_else(|reason| {
        println!("No GPU: {reason}.\nThe same pools will run on host memory, and no kernel will.");
        Device::host()
    });
    let (pinned, managed) = (PinnedAlloc::new(&device)?, ManagedAlloc::new(&device)?);
    let arena = DeviceArenaAlloc::new(&device)?;
    use_collections("PinnedAlloc", &pinned)?;
    use_collections("ManagedAlloc", &managed)?;
    use_collections("DeviceArenaAlloc", &arena)?;
    if device.context().is_none() {
        return Ok(());
    }

    let kernel =
        cuda_allocator::compile(&device, include_str!("collatz.cu"))?.load_function("middle_of_path")?;
    let heap = KernelHeap::growing(&arena)?;
    let gpu = Gpu { device, kernel, heap, expected: (1..=PERIOD as u64).map(middle_of_path).collect() };
    gpu.run("PinnedAlloc", &pinned)?;
    gpu.run("ManagedAlloc", &managed)?;
    gpu.run("DeviceArenaAlloc", &arena)
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

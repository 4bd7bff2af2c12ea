//! What the debug mode costs: the same work with it off and on. Run it without `CUDA_ALLOCATOR_DEBUG`.

#[path = "../support/mod.rs"]
mod support;

use std::hint::black_box;

use cuda_allocator::{
    Device, DeviceArenaAlloc, DeviceVec, KernelHeap,
    collections::Box,
    compile,
    cudarc::driver::{LaunchConfig, PushKernelArg},
};
use support::{
    Result,
    timing::{launch_ms, timed, timed_ms, warm_medians},
};

const ROWS: [&str; 8] = [
    "a `Box` made and dropped, ns",
    "a zeroed buffer made and dropped, us",
    "`snapshot` of 10^6 blocks, printed, ms",
    "churn on 10^3 threads, ms",
    "churn on 10^5 threads, ms",
    "the heap's `check` after that, ms",
    "the heap's size after that, MiB",
    "compiling that kernel, s",
];

fn measure(is_debug: bool) -> Result<[f64; ROWS.len()]> {
    const PAIRS: u32 = 100_000;
    const STEPS: u32 = 100;
    let device = Device::cuda(0)?;
    let builder = DeviceArenaAlloc::builder(&device);
    let (arena, stream) =
        (if is_debug { builder.debug() } else { builder }.build()?, device.default_stream()?);
    let (compiling, module) = timed(|| compile(&device, include_str!("kernels.cu")))?;
    let (kernel, heap) = (module.load_function("churn")?, KernelHeap::growing(&arena)?);
    let mut faults = DeviceVec::<u32>::zeroed(arena.clone(), 1, &stream)?;
    let _live: Vec<_> = (0..1_000_000).map(|_| Box::new_in(0u64, &arena)).collect();

    let figures = warm_medians(5, || {
        let each = |pair: &dyn Fn() -> cuda_allocator::Result<()>| {
            timed(|| (0..PAIRS).try_for_each(|_| pair())).map(|(seconds, ())| seconds / f64::from(PAIRS))
        };
        let boxes = each(&|| Ok(_ = black_box(Box::new_in(0u64, &arena))))?;
        let buffers = each(&|| DeviceVec::<u32, _>::zeroed(&arena, 1000, &stream).map(drop))?;
        let (snapshot, _) = timed_ms(|| Result::<_>::Ok(arena.snapshot().to_string()))?;
        let mut churn = |blocks| {
            let config =
                LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (250, 1, 1), shared_mem_bytes: 0 };
            // SAFETY: the arguments match the kernel's.
            unsafe {
                launch_ms(stream.launch_builder(&kernel).arg(&heap).arg(&STEPS).arg(&mut faults), config)
            }
        };
        let (few, many) = (churn(4)?, churn(400)?);
        let (check, ()) = timed_ms(|| heap.check())?;
        let size = (heap.size() >> 20) as f64;
        Ok([boxes * 1e9, buffers * 1e6, snapshot, few.into(), many.into(), check, size, compiling])
    })?;
    if faults.to_vec()? == [0] { Ok(figures) } else { Err("a block was null, or has changed".into()) }
}

fn main() -> Result<()> {
    let (off, on) = (measure(false)?, measure(true)?);
    println!("{:<42}{:>10}{:>10}", "", "off", "on");
    for (row, (off, on)) in ROWS.iter().zip(off.into_iter().zip(on)) {
        println!("{row:<42}{off:>10.3}{on:>10.3}");
    }
    Ok(())
}

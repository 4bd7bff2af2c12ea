//! What the dropped buffers of busy streams cost an allocation that has nothing to do with them.

use std::sync::Arc;

use cuda_allocator::{
    Device, DeviceArenaAlloc, OnDevice,
    collections::Vec,
    compile,
    cudarc::driver::{CudaStream, LaunchConfig},
};

use crate::support::{
    Result,
    timing::{timed, warm_medians},
};

const ROUNDS: usize = 1000;
const BUSY_FOR_A_SECOND: &str = r#"
extern "C" __global__ void busy() {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  while (now - start < 1000000000ull);
}"#;

pub fn run(device: &Device, stream: &Arc<CudaStream>) -> Result<()> {
    let busy = compile(device, BUSY_FOR_A_SECOND)?.load_function("busy")?;
    println!("\n{:<36}{:>13}{:>9}", "µs to allocate and free 2 MiB", "for the CPU", "uninit");
    for (count, have_events) in [(0, false), (64, false), (64, true)] {
        let arena = DeviceArenaAlloc::new(device)?;
        drop(Vec::<u8, _>::with_capacity_in(16 << 20, &arena));
        let streams =
            (0..count).map(|_| stream.fork()).collect::<std::result::Result<std::vec::Vec<_>, _>>()?;
        let make = |stream| OnDevice::<Vec<u8, _>>::zeroed(&arena, 4096, stream);
        let pairs = streams.iter().map(|stream| Ok((make(stream)?, make(stream)?)));
        for (dropped, mut kept) in pairs.collect::<Result<std::vec::Vec<_>>>()? {
            // SAFETY: the kernel takes no arguments.
            unsafe { kept.stream().launch_builder(&busy).launch(LaunchConfig::for_num_elems(1)) }?;
            drop(dropped);
            if have_events {
                drop(kept.completion()?);
            }
        }
        let [by_cpu, uninit] = warm_medians(5, || {
            Ok([
                microseconds(|| Ok(Vec::<u8, _>::with_capacity_in(2 << 20, &arena)))?,
                // SAFETY: nothing reads the elements.
                microseconds(|| unsafe { OnDevice::<Vec<u8, _>>::uninit(&arena, 2 << 20, stream) })?,
            ])
        })?;
        if arena.stats().waiting < count * 4096 {
            return Err("the streams were not busy throughout".into());
        }
        let name = format!("{count} busy streams{}", if have_events { ", with events" } else { "" });
        println!("{name:<36}{by_cpu:>13.2}{uninit:>9.2}");
    }
    Ok(())
}

/// What it takes to make and drop one buffer, without waiting for any stream.
fn microseconds<B>(make: impl Fn() -> cuda_allocator::Result<B>) -> Result<f64> {
    let (seconds, ()) = timed(|| (0..ROUNDS).try_for_each(|_| make().map(drop)))?;
    Ok(seconds * 1e6 / ROUNDS as f64)
}

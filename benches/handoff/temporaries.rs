//! A loop that makes and drops zeroed buffers on one stream, beside cudarc's `alloc_zeros`.

use std::sync::Arc;

use cuda_allocator::{Device, DeviceArenaAlloc, OnDevice, collections::Vec, cudarc::driver::CudaStream};

use crate::{Result, medians, timed};

const ROUNDS: usize = 1000;

pub fn run(device: &Device, stream: &Arc<CudaStream>) -> Result<()> {
    let mixed: std::vec::Vec<_> = (0..ROUNDS).map(|i| (4096 + i * 7919 % 4096) << (i * 7 % 12)).collect();
    println!("\n{:<26}{:>10}{:>13}{:>15}", "µs for a temporary", "zeroed", "alloc_zeros", "arena's MiB");
    for (name, sizes) in [
        ("4 KiB", &[4 << 10; ROUNDS][..]),
        ("1 MiB", &[1 << 20; ROUNDS]),
        ("64 MiB", &[64 << 20; ROUNDS]),
        ("4 KiB to 16 MiB", &mixed),
    ] {
        let arena = DeviceArenaAlloc::new(device)?;
        let ours = |&bytes: &usize| OnDevice::<Vec<u8, _>>::zeroed(&arena, bytes, stream).map(drop);
        let theirs = |&bytes: &usize| stream.alloc_zeros::<u8>(bytes).map(drop);
        let seconds = medians(5, || {
            let (ours, ()) = timed(stream, || Ok(sizes.iter().try_for_each(ours)?))?;
            let (theirs, ()) = timed(stream, || Ok(sizes.iter().try_for_each(theirs)?))?;
            Ok([ours, theirs])
        })?;
        let [ours, theirs] = seconds.map(|seconds| seconds * 1e6 / ROUNDS as f64);
        println!("{name:<26}{ours:>10.2}{theirs:>13.2}{:>15}", arena.stats().reserved >> 20);
    }
    Ok(())
}

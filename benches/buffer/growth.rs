//! How far a buffer grows in steps of 64 MiB under a limit of 4 GiB, and what a step takes.

use std::sync::Arc;

use cuda_allocator::{
    Device, DeviceArenaAlloc, OnDevice,
    collections::Vec,
    cudarc::driver::{CudaStream, DevicePtr},
};

use crate::support::{Result, timing::timed_on};

const STEP: usize = 64 << 20;
const LIMIT: usize = 4 << 30;

pub fn run(device: &Device, stream: &Arc<CudaStream>) -> Result<()> {
    println!("\n{:<26}{:>12}{:>8}{:>14}", "growing under 4 GiB", "GiB reached", "moves", "µs for a step");
    for name in ["with_max_len", "zeroed"] {
        let arena = DeviceArenaAlloc::builder(device).limit(LIMIT).build()?;
        let mut buffer = match name {
            "zeroed" => OnDevice::<Vec<u8, _>>::zeroed(&arena, 0, stream)?,
            _ => OnDevice::with_max_len(&arena, 2 * LIMIT, stream)?,
        };
        let mut addresses = std::vec::Vec::new();
        let (seconds, ()) = timed_on(stream, || {
            loop {
                match buffer.resize(buffer.len() + STEP) {
                    Err(error) if error.is_out_of_memory() => return Ok(()),
                    outcome => outcome?,
                }
                addresses.push(buffer.device_ptr(stream).0);
            }
        })?;
        let moves = addresses.windows(2).filter(|pair| pair[0] != pair[1]).count();
        let (reached, step) =
            (buffer.len() as f64 / f64::from(1 << 30), seconds * 1e6 / addresses.len() as f64);
        println!("{name:<26}{reached:>12.2}{moves:>8}{step:>14.0}");
    }
    Ok(())
}

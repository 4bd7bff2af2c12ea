//! Times launch plans against one item a thread, for cheap and for costly items.
//!
//! Read the table for what matters: enough blocks to fill the GPU come first, fewer threads help when
//! each has a fixed cost, and waste counts only when it is a large share of the items.

use std::{error::Error, time::Instant};

use cuda_allocator::{
    Device, DeviceArenaAlloc, LaunchPlan, OnDevice, collections::Vec, compile, cudarc::driver::PushKernelArg,
};

const THREADS: u32 = 256;
const REPEATS: u32 = 5;

/// The kernel's sum. An item's result is linear in its index, so two items give all of them.
fn expected(items: u64, rounds: u32) -> u32 {
    let step = |x: u32, round: u32| x.wrapping_mul(1_664_525 + round * 2).wrapping_add(1_013_904_223);
    let [at_0, at_1] = [0, 1].map(|index| (0..rounds).fold(index, step));
    let index_sum = (items * (items - 1) / 2) as u32;
    at_0.wrapping_mul(items as u32).wrapping_add(at_1.wrapping_sub(at_0).wrapping_mul(index_sum))
}

fn main() -> Result<(), Box<dyn Error>> {
    let device = Device::cuda(0)?;
    let stream = device.context().ok_or("no context")?.default_stream();
    let arena = DeviceArenaAlloc::new(&device)?;
    let kernel = compile(&device, include_str!("work.cu"))?.load_function("work")?;
    let resident = LaunchPlan::for_kernel(&device, &kernel).threads_per_block(THREADS);
    let full = resident.build(u32::MAX.into())?.blocks();
    let just_over_one_wave = u64::from(full * THREADS) + 1;

    for (items, rounds) in [(25_600_229, 1), (25_600_229, 100), (just_over_one_wave, 10_000)] {
        println!("\n{items} items of {rounds} round(s)");
        println!("{:<34}{:>8}{:>14}{:>9}{:>10}", "", "blocks", "items/thread", "waste", "ms");
        let one_each = items.div_ceil(THREADS.into()) as u32;
        for (name, plan) in [
            ("one item a thread", LaunchPlan::least_waste(items, THREADS, one_each..=one_each)?),
            ("least waste, 1 block to a full GPU", LaunchPlan::least_waste(items, THREADS, 1..=full)?),
            ("least waste, half to a full GPU", LaunchPlan::least_waste(items, THREADS, full / 2..=full)?),
            ("resident", resident.build(items)?),
        ] {
            let mut sum = OnDevice::<Vec<u32, _>>::zeroed(&arena, 1, &stream)?;
            let mut best = f64::INFINITY;
            for _ in 0..REPEATS {
                let start = Instant::now();
                // SAFETY: the arguments match the kernel's, and blocks are whole warps.
                unsafe {
                    stream
                        .launch_builder(&kernel)
                        .arg(&mut sum)
                        .arg(&items)
                        .arg(&rounds)
                        .launch(plan.config())
                }?;
                stream.synchronize()?;
                best = best.min(start.elapsed().as_secs_f64() * 1e3);
            }
            if sum.into_host()?[0] != expected(items, rounds).wrapping_mul(REPEATS) {
                return Err(format!("the sum is wrong with the plan \"{name}\"").into());
            }
            println!(
                "{name:<34}{:>8}{:>14}{:>9}{best:>10.3}",
                plan.blocks(),
                plan.items_per_thread(),
                plan.waste()
            );
        }
    }
    println!("\nevery sum is right");
    Ok(())
}

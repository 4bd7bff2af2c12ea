//! Shows how to keep pinned memory within a budget, and carry on when an allocation is refused.
//!
//! It pins a block of 132³ doubles for each scan, and streams the blocks to the GPU. At the limit it lets the
//! oldest scan go.
//!
//! Usage: `voxel_blocks [SCANS] [BUDGET_IN_MIB]`

use std::{collections::VecDeque, error::Error, time::Instant};

use cuda_allocator::{
    Device, DeviceArenaAlloc, DeviceVec, IntoDevice, PinnedAlloc,
    cudarc::driver::{LaunchConfig, PushKernelArg, result},
};

const VOXELS: usize = 132 * 132 * 132;
const BLOCK_BYTES: usize = VOXELS * size_of::<f64>();
const GRID: LaunchConfig =
    LaunchConfig { grid_dim: (128, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };

fn argument(position: usize, default: usize) -> Result<usize, Box<dyn Error>> {
    let parse = |text: String| text.parse::<u32>().map_err(|_| format!("`{text}` is not a count"));
    Ok(std::env::args().nth(position).map(parse).transpose()?.map_or(default, |count| count as usize))
}

fn main() -> Result<(), Box<dyn Error>> {
    let (scans, budget) = (argument(1, 100)?, argument(2, 512)? << 20);
    let device = Device::cuda(0)?;
    let stream = device.context().ok_or("a GPU has a context")?.new_stream()?;
    let kernel = cuda_allocator::compile(&device, include_str!("sum.cu"))?.load_function("sum_voxels")?;

    let pinnable = PinnedAlloc::pinnable();
    println!("{} MiB could be pinned; the budget is {} MiB", pinnable >> 20, budget >> 20);
    let pinned = PinnedAlloc::builder(&device).limit(budget.min(pinnable)).build()?;
    let arena = DeviceArenaAlloc::new(&device)?;
    let mut resident = DeviceVec::zeroed(arena.clone(), VOXELS, &stream)?;
    let mut totals = arena.try_zeroed_vec::<f64>(scans)?.into_device(&stream)?;

    let (mut kept, mut most_kept, mut let_go) = (VecDeque::new(), 0, 0);
    let start = Instant::now();
    for scan in 0..scans {
        let mut block = loop {
            match pinned.try_zeroed_vec::<f64>(VOXELS) {
                Ok(block) => break block,
                // Its memory is reused once the GPU has finished with it, and not before.
                Err(refusal) => {
                    drop(kept.pop_front().ok_or_else(|| refusal.to_string())?);
                    if let_go == 0 {
                        println!("scan {scan}: {refusal}");
                    }
                    let_go += 1;
                }
            }
        };
        block.fill(scan as f64);
        let block = block.into_device(&stream)?;
        resident.copy_from(&block)?;
        let (count, scan) = (VOXELS as u32, scan as u32);
        let mut launch = stream.launch_builder(&kernel);
        // SAFETY: the arguments match the kernel's.
        unsafe { launch.arg(&resident).arg(&count).arg(&mut totals).arg(&scan).launch(GRID) }?;
        kept.push_back(block);
        most_kept = most_kept.max(kept.len());
    }
    let totals = totals.into_host()?;
    let pooled = start.elapsed();
    assert!(totals.iter().copied().eq((0..scans).map(|scan| (scan * VOXELS) as f64)), "a sum is wrong");
    println!("{scans} scans summed correctly; {most_kept} kept at once, {let_go} let go");
    println!(
        "PinnedAlloc     {:6.2} ms a scan; {}",
        pooled.as_secs_f64() * 1e3 / scans.max(1) as f64,
        pinned.stats()
    );

    // The same fill and upload, with a driver call to pin each block.
    const SAMPLES: usize = 20;
    let mut plain = stream.alloc_zeros::<f64>(VOXELS)?;
    let start = Instant::now();
    for scan in 0..SAMPLES {
        // SAFETY: the block is zeroed before it is borrowed, and freed after the copy has finished.
        unsafe {
            let block = result::malloc_host(BLOCK_BYTES, 0)?.cast::<f64>();
            block.write_bytes(0, VOXELS);
            let voxels = std::slice::from_raw_parts_mut(block, VOXELS);
            voxels.fill(scan as f64);
            stream.memcpy_htod(&*voxels, &mut plain)?;
            stream.synchronize()?;
            result::free_host(block.cast())?;
        }
    }
    println!("cuMemHostAlloc  {:6.2} ms a scan", start.elapsed().as_secs_f64() * 1e3 / SAMPLES as f64);
    Ok(())
}

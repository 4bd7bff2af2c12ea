//! Every call at random, from two kernels at once, with all contents checked.

use cuda_allocator::{KernelHeap, Result, cudarc::driver::PushKernelArg};

use crate::rig::{MIB, Rig, Tally, assert_like_new, grid};

const MAILBOXES: u32 = 1000;

/// Two concurrent kernels share the heaps and the mailboxes. Sizes are below `16 << octaves`.
fn stress(rig: &Rig, heaps: [&KernelHeap; 2], threads: usize, steps: u32, octaves: u32) -> Result<Tally> {
    let context = rig.stream.context();
    let (kernel, streams) = (rig.kernel("stress"), [context.new_stream()?, context.new_stream()?]);
    let (mailboxes, tally) = (rig.zeroed::<u64>(MAILBOXES as usize)?, rig.zeroed::<Tally>(1)?);
    let launch = |stream: usize, threads: usize, steps: u32| {
        let (seed, mut launch) = (octaves * 2 + stream as u32, streams[stream].launch_builder(&kernel));
        launch.arg(heaps[0]).arg(heaps[1]).arg(&seed).arg(&steps).arg(&octaves);
        launch.arg(&mailboxes).arg(&MAILBOXES).arg(&tally);
        // SAFETY: the arguments match the kernel's. It changes the buffers only through atomics, and the
        // context is synchronised before and after.
        unsafe { launch.launch(grid(threads)) }
    };
    context.synchronize()?;
    launch(0, threads / 2, steps)?;
    launch(1, threads / 2, steps)?;
    context.synchronize()?;
    launch(0, MAILBOXES as usize, 0)?;
    context.synchronize()?;
    let tally = tally.into_host()?[0];
    assert_eq!(tally.faults, 0);
    heaps.into_iter().for_each(assert_like_new);
    Ok(tally)
}

#[test]
#[ignore = "needs a GPU"]
fn lanes_of_one_warp_may_use_different_heaps() -> Result<()> {
    for checked in [false, true] {
        let rig = Rig::with_mode(checked)?;
        let heaps = [&rig.heap(256 * MIB)?, &rig.heap(300 * MIB)?];
        assert_eq!(stress(&rig, heaps, 8000, 20, 8)?.nulls, 0);
        assert_eq!(stress(&rig, heaps, 400, 10, 14)?.nulls, 0);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn exhaustion_corrupts_nothing_and_is_counted() -> Result<()> {
    let rig = Rig::new()?;
    for (bytes, octaves) in [(MIB, 7), (3 * MIB, 10), (8 * MIB, 14)] {
        let heap = rig.heap(bytes)?;
        let nulls = stress(&rig, [&heap, &heap], 8000, 12, octaves)?.nulls;
        assert!(nulls > 0);
        assert_eq!(heap.stats()?.failures, nulls);
    }
    Ok(())
}

/// Too long for compute-sanitizer.
mod at_scale {
    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn a_full_gpu_in_heaps_of_every_size() -> Result<()> {
        for checked in [false, true] {
            let rig = Rig::with_mode(checked)?;
            for (mib, octaves) in [(1, 3), (1, 12), (16, 6), (100, 10), (100, 16), (2048, 14), (20_000, 12)] {
                let heap = rig.heap(mib * MIB)?;
                let nulls = stress(&rig, [&heap, &heap], 400_000, 16, octaves)?.nulls;
                assert_eq!(heap.stats()?.failures, nulls);
                assert_eq!(nulls == 0, mib == 20_000, "{nulls} nulls in {mib} MiB");
            }
        }
        Ok(())
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn ten_billion_operations() -> Result<()> {
        let rig = Rig::new()?;
        let heap = rig.heap(2048 * MIB)?;
        let tally = stress(&rig, [&heap, &heap], 11_000_000, 1000, 5)?;
        println!("{tally:?}");
        assert!(tally.operations >= 10_000_000_000 && tally.nulls == 0);
        Ok(())
    }
}

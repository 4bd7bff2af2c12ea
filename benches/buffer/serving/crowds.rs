//! What many streams, graphs, abandoned awaits and waiting buffers cost.

use std::{hint::black_box, sync::Arc, time::Duration};

use cuda_allocator::{
    Device, DeviceArenaAlloc, DeviceVec, Graph,
    cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg, sys},
};
use futures_lite::future::{block_on, poll_once};

use super::{MIB, Result, kernel, untracked, with_a_keeping_pool};
use crate::support::timing::{median, timed, timed_ms};

pub fn run(device: &Device, stream: &Arc<CudaStream>) -> crate::Result<()> {
    with_a_keeping_pool(device, || {
        let (busy, context) = (kernel(device, "busy")?, untracked(device)?);
        streams(device, &context)?;
        graphs(device, &context)?;
        awaits(device, stream, &busy)?;
        waiting(device, stream, &busy)
    })
}

/// Prints the GPU memory that `action` has taken while its result is alive, and then the figures that it gives.
fn row<T>(name: &str, context: &CudaContext, action: impl FnOnce() -> Result<(String, T)>) -> Result<()> {
    let free = || context.synchronize().and_then(|()| context.mem_get_info()).map(|(free, _)| free);
    let before = free()?;
    let (figures, _kept) = action()?;
    println!("{name:<44}{:>10}{figures}", before.saturating_sub(free()?) / MIB);
    Ok(())
}

fn streams(device: &Device, context: &Arc<CudaContext>) -> Result<()> {
    const BYTES: usize = 64 * MIB;
    println!("\n{:<44}{:>10}{:>10}", "200 streams in turn use 64 MiB", "MiB held", "ms");
    let streams = (0..200).map(|_| context.new_stream()).collect::<Result<Vec<_>, _>>()?;
    let in_turn = |read_back: &dyn Fn(&Arc<CudaStream>) -> Result<Vec<u8>>| {
        let check = |it| -> Result<()> {
            if read_back(it)? == [0; 4096] { Ok(()) } else { Err("not zeroed".into()) }
        };
        timed_ms(|| streams.iter().try_for_each(check)).map(|(ms, ())| (format!("{ms:>10.1}"), ()))
    };
    let arena = DeviceArenaAlloc::new(device)?;
    row("buffers", context, || {
        in_turn(&|it| Ok(DeviceVec::<u8, _>::zeroed(&arena, BYTES, it)?.slice(..4096)?.to_vec()?))
    })?;
    row("cudarc", context, || in_turn(&|it| Ok(it.clone_dtoh(&it.alloc_zeros::<u8>(BYTES)?.slice(..4096))?)))
}

fn graphs(device: &Device, context: &Arc<CudaContext>) -> Result<()> {
    println!(
        "\n{:<44}{:>10}{:>16}{:>24}",
        "32 graphs with temporaries of 8 to 256 MiB", "MiB held", "ms to capture", "ms for first launches"
    );
    let (stream, sizes) = (context.new_stream()?, (1..=32).map(|batch| batch * 8 * MIB));
    let arena = DeviceArenaAlloc::new(device)?;
    row("buffers", context, || {
        // SAFETY: the work uses nothing but a buffer of its own.
        let capture = |bytes| unsafe {
            Graph::capture(&stream, || DeviceVec::<u8, _>::zeroed(&arena, bytes, &stream).map(drop))
        };
        let (ms, mut graphs) = timed_ms(|| sizes.clone().map(capture).collect::<Result<Vec<_>, _>>())?;
        let (launching, ()) = timed_ms(|| -> Result<_> {
            graphs.iter_mut().try_for_each(|(graph, ())| graph.launch())?;
            Ok(stream.synchronize()?)
        })?;
        Ok((format!("{ms:>16.1}{launching:>24.1}"), graphs))
    })?;
    row("cudarc", context, || {
        let capture = |bytes| {
            stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
            drop(stream.alloc_zeros::<u8>(bytes)?);
            let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
            Ok(stream.end_capture(flags)?.ok_or("the graph is empty")?)
        };
        let (ms, graphs) = timed_ms(|| sizes.clone().map(capture).collect::<Result<Vec<_>>>())?;
        let (launching, ()) = timed_ms(|| {
            graphs.iter().try_for_each(|graph| graph.launch()).and_then(|()| stream.synchronize())
        })?;
        Ok((format!("{ms:>16.1}{launching:>24.1}"), graphs))
    })
}

fn occupy(stream: &CudaStream, busy: &CudaFunction, time: Duration) -> Result<()> {
    let nanoseconds = time.as_nanos() as u64;
    let one_thread = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
    // SAFETY: the argument matches the kernel's.
    unsafe { stream.launch_builder(busy).arg(&nanoseconds).launch(one_thread) }?;
    Ok(())
}

fn awaits(device: &Device, slow: &Arc<CudaStream>, busy: &CudaFunction) -> Result<()> {
    const AWAITS_PER_BUFFER: usize = 12;
    println!("\n{:<44}{:>10}", "awaiting a kernel of 10 ms", "ms");
    let (arena, quick) = (DeviceArenaAlloc::new(device)?, slow.fork()?);
    let mut result = DeviceVec::<u8, _>::zeroed(&arena, 1, &quick)?;
    for count in [0, 600] {
        let mut others = (0..count / AWAITS_PER_BUFFER)
            .map(|_| DeviceVec::<u8, _>::zeroed(&arena, 1, slow))
            .collect::<Result<Vec<_>, _>>()?;
        occupy(slow, busy, Duration::from_millis(500))?;
        for index in 0..count {
            if block_on(poll_once(others[index / AWAITS_PER_BUFFER].completion()?)).is_some() {
                return Err("the long kernel ended early".into());
            }
        }
        let mut wake = || {
            occupy(&quick, busy, Duration::from_millis(10))?;
            quick.memset_zeros(&mut result)?;
            Result::<_>::Ok(block_on(result.completion()?)?)
        };
        let times = (0..9).map(|_| Ok(timed_ms(&mut wake)?.0)).collect::<Result<Vec<_>>>()?;
        let worst = times.iter().copied().fold(0.0, f64::max);
        println!(
            "{:<44}{:>10.2}, at worst {worst:.2}",
            format!("after {count} abandoned awaits"),
            median(times)
        );
        slow.synchronize()?;
    }
    Ok(())
}

fn waiting(device: &Device, stream: &Arc<CudaStream>, busy: &CudaFunction) -> Result<()> {
    const CALLS: usize = 100;
    println!("\n{:<44}{:>10}", "available()", "µs");
    for count in [10, 100_000] {
        let arena = DeviceArenaAlloc::new(device)?;
        let buffers = (0..count)
            .map(|_| DeviceVec::<u8, _>::zeroed(&arena, 4096, stream))
            .collect::<Result<Vec<_>, _>>()?;
        occupy(stream, busy, Duration::from_millis(600))?;
        drop(buffers);
        let (seconds, ()) =
            timed(|| Result::<_>::Ok((0..CALLS).for_each(|_| _ = black_box(arena.available()))))?;
        if arena.stats().waiting < count * 4096 {
            return Err("the buffers were not waiting throughout".into());
        }
        println!("{:<44}{:>10.2}", format!("with {count} buffers waiting"), seconds * 1e6 / CALLS as f64);
    }
    Ok(())
}

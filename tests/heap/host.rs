//! What the host's calls on a heap cost, and what they wait for. The bounds on time are for an H100 or
//! H200 that nothing else uses.

use std::{
    ptr,
    sync::Arc,
    time::{Duration, Instant},
};

use cuda_allocator::{
    Device, DeviceArenaAlloc, Error, Jagged, KernelHeap, KernelVector, RangeState, Result, compile,
    cudarc::driver::{CudaContext, CudaFunction, CudaStream, PushKernelArg, sys},
};

use crate::{
    rig::{GIB, MIB, Rig, assert_like_new, grid},
    support::audited::Audited,
};

fn median(runs: usize, mut action: impl FnMut() -> Result<()>) -> Result<Duration> {
    let time = |_| {
        let start = Instant::now();
        action().map(|()| start.elapsed())
    };
    let mut times = (0..runs).map(time).collect::<Result<Vec<_>>>()?;
    times.sort_unstable();
    Ok(times[runs / 2])
}

/// Prints each figure, and then fails if any is above its bound.
#[track_caller]
fn assert_within(figures: &[(String, Duration, Duration)]) {
    figures.iter().for_each(|(what, time, bound)| println!("{what}: {time:.1?}, of {bound:.1?} allowed"));
    assert!(figures.iter().all(|(_, time, bound)| time <= bound));
}

/// Vector `i` of the result has `i % 50` elements, which count up from `i`.
pub fn collect(rig: &Rig, heap: &KernelHeap, count: usize) -> Result<Vec<KernelVector<u32>>> {
    let (mut vectors, kernel, n) =
        (rig.zeroed::<KernelVector<u32>>(count)?, rig.kernel("collect"), count as u32);
    let mut launch = rig.stream.launch_builder(&kernel);
    launch.arg(heap).arg(&mut vectors).arg(&n);
    // SAFETY: the arguments match the kernel's.
    unsafe { launch.launch(grid(count)) }?;
    Ok(vectors.into_host()?.to_vec())
}

/// `lists` are every `step`th of what [`collect`] makes.
#[track_caller]
pub fn assert_collected(lists: &Jagged<u32>, count: usize, step: usize) {
    assert_eq!(lists.offsets.len(), count + 1);
    for (index, first) in (0..count).map(|index| (index, (index * step) as u32)) {
        assert!(lists.get(index).unwrap().iter().copied().eq(first..first + first % 50), "vector {index}");
    }
}

/// A second context on the rig's GPU. cudarc's call for that is missing from some of its bindings.
fn other_context(rig: &Rig) -> Result<Arc<CudaContext>> {
    type Create = unsafe extern "C" fn(*mut sys::CUcontext, u32, sys::CUdevice) -> sys::CUresult;
    let (gpu, mut context) = (rig.stream.context().cu_device(), ptr::null_mut());
    // SAFETY: that is the function's type, and cudarc becomes the only owner of the new context.
    unsafe {
        let driver =
            libloading::Library::new(if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" }).unwrap();
        driver.get::<Create>("cuCtxCreate_v2").unwrap()(&mut context, 0, gpu).result()?;
        sys::cuCtxPopCurrent_v2(&mut context).result()?;
        Ok(CudaContext::from_raw_context(0, gpu, context)?)
    }
}

/// Keeps streams busy.
struct Delay(CudaFunction);

impl Delay {
    fn new(device: &Device) -> Result<Self> {
        let source = r#"
            #include <cuda_allocator.cuh>
            using u64 = unsigned long long;
            __device__ u64 now() {
              u64 ns;
              asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
              return ns;
            }
            extern "C" __global__ void delay(cuda_allocator::Heap heap, u64 ns, u64 bytes) {
              if (threadIdx.x != 0) return;
              for (auto start = now(); now() - start < ns;) continue;
              if (bytes) (void)heap.malloc(bytes);
            }"#;
        Ok(Self(compile(device, source)?.load_function("delay")?))
    }

    /// After `time`, the kernel asks `heap` for `bytes`, unless that is 0.
    fn launch(&self, stream: &CudaStream, time: Duration, heap: &KernelHeap, bytes: usize) -> Result<()> {
        let (ns, bytes) = (time.as_nanos() as u64, bytes as u64);
        let mut launch = stream.launch_builder(&self.0);
        launch.arg(heap).arg(&ns).arg(&bytes);
        // SAFETY: the arguments match the kernel's, and the tests wait for it if it uses the heap.
        unsafe { launch.launch(grid(1)) }?;
        Ok(())
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_stream_forms_wait_for_every_stream_that_they_are_given() -> Result<()> {
    let rig = Rig::new()?;
    let (delay, heap, other) =
        (Delay::new(&rig.device)?, rig.heap(16 * MIB)?, rig.stream.context().new_stream()?);
    let time = Duration::from_millis(50);
    delay.launch(&other, time, &heap, GIB)?;
    assert_eq!(heap.failures_on(&other)?, 1);
    delay.launch(&other, time, &heap, 48)?;
    let stats = heap.stats_on(&[&rig.stream, &other])?;
    assert_eq!((stats.blocks, stats.in_use, stats.failures), (1, 48, 1));
    assert_eq!(heap.stats()?, stats);

    // This kernel would fault if the heap went first.
    delay.launch(&other, time, &heap, 48)?;
    // SAFETY: no other stream has work.
    unsafe { heap.release_on(&[&rig.stream, &other]) }?;
    other.synchronize()?;
    assert_eq!((rig.arena.stats().reserved, rig.arena.last_error()), (0, None));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn neither_a_new_heap_nor_the_stream_forms_wait_for_another_stream_at_scale() -> Result<()> {
    const BUSY: Duration = Duration::from_secs(2);
    let rig = Rig::new()?;
    let (delay, heap, busy) =
        (Delay::new(&rig.device)?, rig.heap(8 * GIB)?, rig.stream.context().new_stream()?);
    let (vectors, ours) = (collect(&rig, &heap, 1000)?, [&*rig.stream]);
    let start = Instant::now();
    delay.launch(&busy, BUSY, &heap, 0)?;
    let check = |call: &str| assert!(start.elapsed() < BUSY / 2, "{call} waited");

    assert_eq!(heap.failures_on(&rig.stream)?, 0);
    check("failures_on");
    assert_eq!(heap.stats_on(&ours)?.blocks, 980);
    check("stats_on");
    assert_eq!(heap.read_on::<u32>(&ours, vectors[3].address(), 3)?, [3, 4, 5]);
    check("read_on");
    assert_collected(&heap.read_vectors_on(&ours, &vectors)?, 1000, 1);
    check("read_vectors_on");
    let second = rig.audited_heap(4 * MIB)?;
    check("new");
    // SAFETY: the running kernel does not touch the heap.
    unsafe { heap.release_on(&ours) }?;
    check("release_on");
    assert_like_new(&second);
    assert!(start.elapsed() > BUSY * 9 / 10, "stats did not wait");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn the_stream_forms_refuse_no_streams_and_those_of_another_context() -> Result<()> {
    let rig = Rig::new()?;
    let (heap, foreign) = (rig.heap(4 * MIB)?, other_context(&rig)?.new_stream()?);
    assert!(matches!(heap.stats_on(&[]), Err(Error::NoStreams { .. })));
    assert!(matches!(heap.failures_on(&foreign), Err(Error::WrongDevice { .. })));
    assert!(matches!(heap.read_on::<u8>(&[&rig.stream], 64, 1), Err(Error::NotABlock { .. })));
    // Each context has its own copy of the kernels that check a heap.
    let their_arena = DeviceArenaAlloc::new(&foreign.context().clone().into())?;
    let theirs = Audited::from(KernelHeap::new(&their_arena, 4 * MIB)?);
    assert_eq!(theirs.stats_on(&[&foreign])?, heap.stats()?);
    // SAFETY: no kernel has used it.
    assert!(matches!(unsafe { heap.release_on(&[&rig.stream, &foreign]) }, Err(Error::WrongDevice { .. })));
    assert_eq!((rig.arena.trim(), rig.arena.stats().reserved), (4 * MIB, 0));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn threads_read_different_heaps_at_once() -> Result<()> {
    let rig = Rig::new()?;
    let read_repeatedly = |heap: Audited, vectors: Vec<KernelVector<u32>>| {
        let (stream, stats) = (rig.stream.context().new_stream()?, heap.stats()?);
        for _ in 0..20 {
            assert_collected(&heap.read_vectors_on(&[&stream], &vectors)?, vectors.len(), 1);
            assert_eq!(heap.stats_on(&[&stream])?, stats);
        }
        assert_eq!(heap.snapshot()?.bytes(RangeState::Used) as u64, stats.in_use);
        Ok(())
    };
    let filled = |count| rig.audited_heap(64 * MIB).and_then(|heap| Ok((collect(&rig, &heap, count)?, heap)));
    let heaps = [filled(100)?, filled(3000)?, filled(50_000)?];
    std::thread::scope(|scope| {
        let threads = heaps.map(|(vectors, heap)| scope.spawn(|| read_repeatedly(heap, vectors)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn the_failure_count_takes_twenty_microseconds_at_scale() -> Result<()> {
    let rig = Rig::new()?;
    let heap = rig.audited_heap(2 * GIB)?;
    assert_eq!(rig.allocate(&heap, &mut [0; 4], &[48, 3 << 30, 3 << 30, 3 << 30])?, 3);
    let time = median(1001, || heap.failures_on(&rig.stream).map(|failures| assert_eq!(failures, 3)))?;
    assert_within(&[("failures_on".into(), time, Duration::from_micros(20))]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn statistics_of_eight_empty_gibibytes_take_five_milliseconds_at_scale() -> Result<()> {
    let (rig, mut figures) = (Rig::new()?, Vec::new());
    for gib in [8, 64] {
        let (heap, bound) = (rig.audited_heap(gib * GIB)?, Duration::from_millis(5) * (gib as u32 / 8));
        figures.push((format!("{gib} GiB, empty"), median(11, || heap.stats().map(drop))?, bound));
        // Every page is then a slab, which is the most there is to check.
        let count = gib * GIB / 8192;
        assert!(rig.allocate(&heap, &mut vec![0; count], &vec![8192; count])? > 0);
        figures.push((format!("{gib} GiB, full"), median(11, || heap.stats().map(drop))?, 2 * bound));
    }
    assert_within(&figures);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn reading_costs_what_is_asked_for_at_scale() -> Result<()> {
    const VECTORS: usize = 1_000_000;
    let (rig, mut figures) = (Rig::new()?, Vec::new());
    let heap = rig.audited_heap(64 * GIB)?;
    let vectors = collect(&rig, &heap, VECTORS)?;
    for (count, bound_ms) in [(10, 2), (17, 2), (1000, 2), (30_000, 20), (VECTORS, 300)] {
        // Far apart, and of many lengths.
        let step = (VECTORS / count - 1) | 1;
        let chosen: Vec<_> = vectors.iter().copied().step_by(step).take(count).collect();
        assert_collected(&heap.read_vectors(&chosen)?, count, step);
        let time = median(5, || heap.read_vectors(&chosen).map(drop))?;
        figures.push((format!("{count} vectors"), time, Duration::from_millis(bound_ms)));
    }
    let time = median(11, || heap.read::<u32>(vectors[49].address(), 49).map(drop))?;
    figures.push(("one block".into(), time, Duration::from_micros(200)));
    assert_within(&figures);
    Ok(())
}

//! A heap while a stream captures a graph. No other test may wait for the context meanwhile.

use std::{sync::mpsc, thread};

use cuda_allocator::{
    DeviceArenaAlloc, Error, KernelHeap, Result,
    cudarc::driver::{
        CudaGraph, PushKernelArg,
        sys::{CUgraphInstantiate_flags, CUstreamCaptureMode},
    },
};

use crate::{
    audited::Audited,
    host::{assert_collected, collect},
    rig::{MIB, Rig, Tally, assert_like_new, grid},
};

/// Older cudarc cannot say "no flags", and this one changes nothing in a graph that allocates no memory.
const GRAPH_FLAGS: CUgraphInstantiate_flags =
    CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;

fn capture(rig: &Rig, action: impl FnOnce()) -> Result<Option<CudaGraph>> {
    rig.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    action();
    Ok(rig.stream.end_capture(GRAPH_FLAGS)?)
}

/// Runs `action` while another thread captures a graph on a stream of its own, and then replays that graph.
fn beside_a_capture(rig: &Rig, action: impl FnOnce()) -> Result<()> {
    let stream = rig.stream.context().new_stream()?;
    let mut buffer = rig.upload(&[1u8; 16])?;
    buffer.move_to(&stream)?;
    stream.synchronize()?;
    // Each side goes on when the other drops its sender, so a panic hangs neither.
    let ((begun, has_begun), (acted, has_acted)) = (mpsc::channel::<()>(), mpsc::channel::<()>());
    thread::scope(|scope| {
        let capturing = scope.spawn(move || {
            stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
            stream.memset_zeros(&mut buffer)?;
            drop(begun);
            let _ = has_acted.recv();
            stream.end_capture(GRAPH_FLAGS)?.unwrap().launch()?;
            stream.synchronize()?;
            assert_eq!(buffer.into_host()?[..], [0; 16]);
            Ok(())
        });
        let (acted, _) = (acted, has_begun.recv());
        action();
        drop(acted);
        capturing.join().unwrap()
    })
}

#[test]
#[ignore = "needs a GPU"]
fn the_stream_forms_spare_another_threads_capture() -> Result<()> {
    let rig = Rig::new()?;
    let arena = DeviceArenaAlloc::new(&rig.device)?;
    let heap = KernelHeap::new(&arena, 16 * MIB)?;
    let (vectors, stats, ours) = (collect(&rig, &heap, 1000)?, heap.stats()?, [&*rig.stream]);
    beside_a_capture(&rig, || {
        assert_eq!((heap.failures_on(&rig.stream), heap.stats_on(&ours)), (Ok(0), Ok(stats)));
        assert_eq!(heap.read_on::<u32>(&ours, vectors[3].address(), 3), Ok(vec![3, 4, 5]));
        for count in [10, 1000] {
            assert_collected(&heap.read_vectors_on(&ours, &vectors[..count]).unwrap(), count, 1);
        }
        // SAFETY: its one kernel has finished.
        unsafe { heap.release_on(&ours) }.unwrap();
        assert_eq!((arena.stats().reserved, arena.last_error()), (0, None));
    })
}

#[test]
#[ignore = "needs a GPU"]
fn the_stream_forms_refuse_a_capturing_stream_and_leave_its_capture_valid() -> Result<()> {
    let rig = Rig::new()?;
    let arena = DeviceArenaAlloc::new(&rig.device)?;
    let (heap, mut buffer) = (KernelHeap::new(&arena, 4 * MIB)?, rig.zeroed::<u8>(16)?);
    let graph = capture(&rig, || {
        rig.stream.memset_zeros(&mut buffer).unwrap();
        assert!(matches!(heap.failures_on(&rig.stream), Err(Error::Capturing { .. })));
        assert!(matches!(heap.stats_on(&[&rig.stream]), Err(Error::Capturing { .. })));
        // SAFETY: no kernel has used it.
        assert!(matches!(unsafe { heap.release_on(&[&rig.stream]) }, Err(Error::Capturing { .. })));
    })?;
    assert!(graph.is_some());
    assert_eq!((arena.trim(), arena.stats().reserved), (4 * MIB, 0));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn making_a_heap_or_being_refused_one_leaves_a_capture_valid() -> Result<()> {
    let rig = Rig::new()?;
    let arena = DeviceArenaAlloc::builder(&rig.device).limit(8 * MIB).build()?;
    let (mut heap, mut buffer) = (None, rig.zeroed::<u8>(16)?);
    let graph = capture(&rig, || {
        rig.stream.memset_zeros(&mut buffer).unwrap();
        assert!(matches!(KernelHeap::new(&arena, 64 * MIB), Err(Error::LimitReached { .. })));
        heap = Some(Audited::from(KernelHeap::new(&arena, 4 * MIB).unwrap()));
    })?;
    assert!(graph.is_some());
    assert_like_new(&heap.unwrap());
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_wait_during_a_capture_is_refused_and_changes_nothing() -> Result<()> {
    let rig = Rig::new()?;
    let (mut heap, mut blocks) = (rig.audited_heap(4 * MIB)?, [0]);
    rig.allocate(&heap, &mut blocks, &[48])?;
    let before = heap.stats()?;
    type Call<'a> = &'a dyn Fn(&mut KernelHeap) -> Result<()>;
    let calls: [Call<'_>; 4] =
        [&|heap| heap.reset(), &|heap| heap.grow(MIB), &|heap| heap.stats().map(drop), &|heap| {
            heap.read::<u8>(blocks[0], 1).map(drop)
        }];
    for call in calls {
        let mut result = Ok(());
        assert!(capture(&rig, || result = call(&mut heap)).is_err());
        assert!(matches!(result, Err(Error::Capturing { .. })), "{result:?}");
    }
    assert_eq!((heap.size(), heap.stats()?), (4 * MIB, before));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_heap_dropped_during_a_capture_stays_counted_until_the_next_wait() -> Result<()> {
    let rig = Rig::new()?;
    let heap = rig.heap(4 * MIB)?;
    assert!(capture(&rig, || drop(heap)).is_err());
    assert_eq!(rig.arena.stats().reserved, 4 * MIB);
    assert!(matches!(rig.arena.last_error(), Some(Error::Capturing { .. })));
    assert_eq!((rig.arena.trim(), rig.arena.stats().reserved), (4 * MIB, 0));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn heaps_dropped_during_other_threads_captures_make_room_for_the_next() -> Result<()> {
    let rig = Rig::new()?;
    let arena = DeviceArenaAlloc::builder(&rig.device).limit(64 * MIB).build()?;
    for _ in 0..4 {
        let heap = KernelHeap::new(&arena, 48 * MIB)?;
        assert!(beside_a_capture(&rig, || drop(heap)).is_err());
        assert_eq!(arena.stats().reserved, 48 * MIB);
    }
    assert_like_new(&KernelHeap::new(&arena, 4 * MIB)?);
    assert_eq!(arena.stats().reserved, 0);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_from_before_growth_still_allocates() -> Result<()> {
    const BLOCKS: usize = 1000;
    let rig = Rig::new()?;
    let (mut heap, kernel) = (rig.audited_heap(4 * MIB)?, rig.kernel("allocate"));
    let (mut blocks, sizes) = (rig.zeroed::<u64>(BLOCKS)?, rig.upload(&[48u32; BLOCKS])?);
    let (mut tally, n) = (rig.zeroed::<Tally>(1)?, BLOCKS as u32);
    let graph = capture(&rig, || {
        let mut launch = rig.stream.launch_builder(&kernel);
        launch.arg(&heap).arg(&mut blocks).arg(&sizes).arg(&n).arg(&mut tally);
        // SAFETY: the arguments match the kernel's, and outlive the graph's one replay.
        unsafe { launch.launch(grid(BLOCKS)) }.unwrap();
    })?;
    heap.grow(60 * MIB)?;
    graph.unwrap().launch()?;
    assert_eq!((heap.stats()?.blocks, heap.stats()?.failures), (BLOCKS as u64, 0));
    rig.release(&heap, &mut blocks.into_host()?, 0)?;
    assert_like_new(&heap);
    Ok(())
}

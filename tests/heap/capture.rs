//! A heap while a stream captures a graph. No other test may wait for the context meanwhile.

use cuda_allocator::{
    DeviceArenaAlloc, Error, KernelHeap, Result,
    cudarc::driver::{
        CudaGraph, PushKernelArg,
        sys::{CUgraphInstantiate_flags, CUstreamCaptureMode},
    },
};

use crate::rig::{MIB, Rig, Tally, assert_like_new, grid};

fn capture(rig: &Rig, action: impl FnOnce()) -> Result<Option<CudaGraph>> {
    rig.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    action();
    Ok(rig.stream.end_capture(CUgraphInstantiate_flags(0))?)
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
        heap = Some(KernelHeap::new(&arena, 4 * MIB).unwrap());
    })?;
    assert!(graph.is_some());
    assert_like_new(&heap.unwrap());
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_wait_during_a_capture_is_refused_and_changes_nothing() -> Result<()> {
    let rig = Rig::new()?;
    let (mut heap, mut blocks) = (rig.heap(4 * MIB)?, [0]);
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
fn a_heap_dropped_during_a_capture_stays_counted() -> Result<()> {
    let rig = Rig::new()?;
    let heap = rig.heap(4 * MIB)?;
    assert!(capture(&rig, || drop(heap)).is_err());
    assert_eq!(rig.arena.stats().reserved, 4 * MIB);
    assert!(matches!(rig.arena.last_error(), Some(Error::Capturing { .. })));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_from_before_growth_still_allocates() -> Result<()> {
    const BLOCKS: usize = 1000;
    let rig = Rig::new()?;
    let (mut heap, kernel) = (rig.heap(4 * MIB)?, rig.kernel("allocate"));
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

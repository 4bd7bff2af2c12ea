//! Nothing spoils a graph capture.

use std::sync::Arc;

use cuda_allocator::{
    Error, IntoDevice, OnDevice,
    collections::Vec,
    cudarc::driver::{CudaGraph, CudaStream, sys},
};

use crate::rig::{Rig, assert_all, filled, on_device};

/// Older cudarc cannot say "no flags", and this one changes nothing in a graph that allocates no memory.
const GRAPH_FLAGS: sys::CUgraphInstantiate_flags =
    sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;

/// Captures `action` in the strictest mode, and fails if that spoils the capture.
pub fn capture(stream: &Arc<CudaStream>, action: impl FnOnce()) -> CudaGraph {
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    action();
    stream.end_capture(GRAPH_FLAGS).unwrap().unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn a_handoff_during_a_capture_is_refused() {
    let rig = Rig::new();
    let [stream, other, _] = &rig.streams;
    with_each!(alloc in rig {
        let (mut xs, lost) = (on_device(alloc, 100, 1, stream), on_device(alloc, 100, 1, stream));
        let mut elsewhere = on_device(alloc, 100, 1, other);
        let graph = capture(stream, || {
            let refused = filled(alloc, 100, 3).try_into_device(stream).unwrap_err();
            assert_all(&refused.collection, 3);
            let errors = [
                refused.error,
                OnDevice::<Vec<u8, _>>::zeroed(alloc, 1, stream).unwrap_err(),
                lost.into_host().unwrap_err(),
                xs.is_ready().unwrap_err(),
                xs.move_to(other).unwrap_err(),
                elsewhere.move_to(stream).unwrap_err(),
            ];
            assert!(errors.iter().all(|error| matches!(error, Error::Capturing { .. })), "{errors:?}");
            rig.kernels.add(stream, &mut xs, 100, 1);
        });
        graph.launch().unwrap();
        graph.launch().unwrap();
        assert_all(&xs.into_host().unwrap(), 3);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_buffer_dropped_during_a_capture_is_held_for_the_work_before_it() {
    let rig = Rig::new();
    let stream = &rig.streams[0];
    let (xs, mut copy) = (on_device(&rig.pinned, 1000, 1, stream), on_device(&rig.arena, 1000, 0, stream));
    let gate = rig.gate(stream);
    copy.copy_from(&xs).unwrap();
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    drop(xs);
    let _overwriting = filled(&rig.pinned, 1000, 2);
    assert!(rig.pinned.stats().waiting >= 4000);
    gate.open();
    stream.end_capture(GRAPH_FLAGS).unwrap();

    assert_all(&copy.into_host().unwrap(), 1);
    // The first look records the event, and the second finds it passed.
    rig.pinned.stats();
    stream.synchronize().unwrap();
    assert_eq!((rig.pinned.stats().waiting, rig.pinned.last_error()), (0, None));
}

#[test]
#[ignore = "needs a GPU"]
fn buffers_used_on_other_streams_can_be_captured() {
    let rig = Rig::new();
    let [stream, other, _] = &rig.streams;
    let (mut xs, mut ys) = (on_device(&rig.arena, 100, 1, stream), on_device(&rig.arena, 100, 1, other));
    other.memset_zeros(&mut xs).unwrap();
    rig.kernels.add(other, &mut ys, 100, 1);
    let graph = capture(stream, || {
        xs.copy_from(&ys).unwrap();
        rig.kernels.add(stream, &mut xs, 100, 5);
    });
    graph.launch().unwrap();
    assert_all(&xs.into_host().unwrap(), 7);
}

#[test]
#[ignore = "needs a GPU"]
fn pools_grow_and_other_streams_take_handoffs_during_a_capture() {
    let rig = Rig::new();
    let [stream, other, _] = &rig.streams;
    let mut xs = on_device(&rig.arena, 100, 1, stream);
    let graph = capture(stream, || {
        with_each!(alloc in rig {
            let before = alloc.stats().driver_allocations;
            let ys = filled(alloc, 10 << 20, 4).into_device(other).unwrap();
            assert!(alloc.stats().driver_allocations > before);
            assert_all(&ys.into_host().unwrap(), 4);
        });
        rig.kernels.add(stream, &mut xs, 100, 1);
    });
    graph.launch().unwrap();
    assert_all(&xs.into_host().unwrap(), 2);
}

#[test]
#[ignore = "needs a GPU"]
fn a_second_stream_joins_the_homes_capture() {
    let rig = Rig::new();
    let [stream, other, _] = &rig.streams;
    let mut xs = on_device(&rig.arena, 100, 1, stream);
    let graph = capture(stream, || {
        rig.kernels.add(stream, &mut xs, 100, 1);
        other.memset_zeros(&mut xs).unwrap();
        stream.join(other).unwrap();
        rig.kernels.add(stream, &mut xs, 100, 5);
    });
    graph.launch().unwrap();
    assert_all(&xs.into_host().unwrap(), 5);
}

#[test]
#[ignore = "needs a GPU"]
fn a_visit_during_a_spoilt_capture_is_waited_for() {
    let rig = Rig::new();
    let [stream, other, _] = &rig.streams;
    let mut xs = on_device(&rig.pinned, 100, 1, stream);
    let twos = on_device(&rig.arena, 100, 2, other);
    let gate = rig.gate(other);
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
    assert!(stream.synchronize().is_err());
    let copied = other.memcpy_dtod(&twos, &mut xs);
    assert!(stream.end_capture(GRAPH_FLAGS).is_err());
    copied.unwrap();
    gate.open_during(|| assert_all(xs.wait().unwrap(), 2));
}

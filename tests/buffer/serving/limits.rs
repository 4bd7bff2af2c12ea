//! A pool at its limit serves what it can, and otherwise refuses at once and says why.

use cuda_allocator::{DeviceArenaAlloc, DeviceVec, Error, without_waiting};

use crate::support::{
    MIB,
    gpu::{Rig, assert_all, zeroed},
    graphs::{graph_of, on_another_thread},
    subject::Subject,
};

type Bytes<'a> = DeviceVec<u8, &'a DeviceArenaAlloc>;

#[track_caller]
fn assert_out_of_memory(error: Error) {
    assert!(error.is_out_of_memory(), "{error}");
}

#[test]
#[ignore = "needs a GPU"]
fn an_arena_gets_the_memory_that_another_dropped_on_an_idle_stream() {
    let rig = Rig::new();
    let [first, second, _] = &rig.streams;
    let bytes = rig.context().mem_get_info().unwrap().0 / 10 * 6;
    drop(Bytes::zeroed(&rig.arena, bytes, first).unwrap());
    first.synchronize().unwrap();
    let other = DeviceArenaAlloc::new(rig.device).unwrap();
    let served = Bytes::zeroed(&other, bytes, second).unwrap();
    assert_eq!(served.slice(bytes - 1..).unwrap().to_vec().unwrap(), [0]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_request_that_no_waiting_memory_could_serve_is_refused_at_once() {
    let rig = Rig::new();
    let ([busy, asking, _], arena) = (&rig.streams, DeviceArenaAlloc::limited(rig.device, 256 * MIB));
    let _live = Bytes::zeroed(&arena, 200 * MIB, asking).unwrap();
    let gate = rig.gate(busy);
    drop(Bytes::zeroed(&arena, 4096, busy).unwrap());
    assert_out_of_memory(Bytes::zeroed(&arena, 100 * MIB, asking).unwrap_err());
    assert_out_of_memory(arena.try_zeroed_vec::<u8>(100 * MIB).unwrap_err());
    gate.open();
}

#[test]
#[ignore = "needs a GPU"]
fn without_waiting_refuses_what_only_a_wait_could_serve() {
    let rig = Rig::new();
    let (stream, arena) = (&rig.streams[0], DeviceArenaAlloc::limited(rig.device, 4 * MIB));
    let gate = rig.gate(stream);
    drop(zeroed(&arena, MIB, stream));
    assert_out_of_memory(without_waiting(|| arena.try_zeroed_vec::<u32>(MIB)).unwrap_err());
    drop(without_waiting(|| zeroed(&arena, MIB, stream)));
    gate.open_during(|| assert_all(&arena.try_zeroed_vec(MIB).unwrap(), 0));
}

#[test]
#[ignore = "needs a GPU"]
fn memory_that_waits_on_another_threads_capture_gives_an_out_of_memory_error() {
    let rig = Rig::new();
    let ([capturing, asking, _], arena) = (&rig.streams, DeviceArenaAlloc::limited(rig.device, 4 * MIB));
    let mut counter = zeroed(&rig.arena, 1, capturing);
    let gate = rig.gate(capturing);
    let whole = zeroed(&arena, MIB, capturing);
    let mut graph = graph_of(capturing, || {
        drop(whole);
        assert_out_of_memory(on_another_thread(|| Bytes::zeroed(&arena, 4 * MIB, asking).unwrap_err()));
        assert_out_of_memory(on_another_thread(|| arena.try_zeroed_vec::<u8>(4 * MIB).unwrap_err()));
        rig.kernels.add(capturing, &mut counter, 1, 1);
        drop(gate);
    });
    graph.launch().unwrap();
    assert_eq!(counter.to_vec().unwrap(), [1]);
    assert_all(&zeroed(&arena, MIB, asking).to_vec().unwrap(), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn a_refusal_among_holes_names_the_fragmentation_and_the_largest_hole() {
    let rig = Rig::new();
    let (stream, arena) = (&rig.streams[0], DeviceArenaAlloc::limited(rig.device, 1024 * MIB));
    let all: Vec<_> = (0..1024).map(|_| Bytes::zeroed(&arena, MIB, stream).unwrap()).collect();
    let _every_other: Vec<_> = all.into_iter().step_by(2).collect();
    let error = Bytes::zeroed(&arena, 2 * MIB, stream).unwrap_err();
    let text = error.to_string();
    assert!(text.contains("fragment") && text.contains(&MIB.to_string()), "{text}");
    assert_out_of_memory(error);
}

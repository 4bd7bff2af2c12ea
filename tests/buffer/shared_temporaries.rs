//! The graphs of one stream share the memory of their temporaries, and of nothing else.

use std::sync::Arc;

use cuda_allocator::{DeviceArenaAlloc, DeviceVec, Graph, cudarc::driver::CudaStream};

use crate::{
    graphs::graph,
    support::{
        MIB,
        gpu::{Rig, assert_all, zeroed},
    },
};

/// A graph whose kept buffer gets `value` by way of three temporaries of `len` elements, one of them on `side`.
fn chain(
    rig: &Rig,
    arena: &DeviceArenaAlloc,
    [stream, side]: [&Arc<CudaStream>; 2],
    (len, kept_len): (usize, usize),
    value: u32,
) -> (Graph, DeviceVec<u32>) {
    graph(stream, || {
        let mut first = zeroed(arena, len, stream);
        rig.kernels.add(stream, &mut first, len, value - 1);
        let second = first.try_clone().unwrap();
        drop(first);
        let mut kept = zeroed(arena.clone(), kept_len, stream);
        let mut third = second.try_clone().unwrap();
        rig.kernels.add(side, &mut third, len, 1);
        kept.copy_from(&third.slice(len - kept_len..).unwrap()).unwrap();
        kept
    })
}

#[test]
#[ignore = "needs a GPU"]
fn kept_buffers_of_any_size_survive_the_other_graphs_and_their_drops() {
    let rig = Rig::new();
    let [stream, side, _] = &rig.streams;
    let sizes = (1..=12).map(|index| (index * 7 % 12 * MIB + 300_001, [100, 300_000][index % 2]));
    let mut graphs: Vec<_> =
        sizes.zip(1..).map(|(lens, value)| chain(&rig, &rig.arena, [stream, side], lens, value)).collect();
    // The largest has three temporaries of 45 MiB, and all together have 830 MiB.
    assert!(rig.arena.stats().reserved <= 200 * MIB, "{}", rig.arena.stats());
    let mut kept = Vec::new();
    while let Some(last) = graphs.last_mut() {
        last.0.launch().unwrap();
        kept.extend(graphs.pop().map(|(_, buffer)| buffer));
        graphs.iter_mut().for_each(|(graph, _)| graph.launch().unwrap());
        rig.arena.trim();
    }
    for (buffer, value) in kept.into_iter().rev().zip(1..) {
        assert_all(&buffer.into_host().unwrap(), value);
    }
    rig.arena.trim();
    assert_eq!((rig.arena.stats().in_use, rig.arena.stats().reserved, rig.arena.last_error()), (0, 0, None));
}

#[test]
#[ignore = "needs a GPU"]
fn the_graphs_of_two_streams_run_at_once_and_share_nothing() {
    let rig = Rig::new();
    let [first, second, side] = &rig.streams;
    let mut graphs = [(first, 1), (second, 2)]
        .map(|(it, value)| chain(&rig, &rig.arena, [it, side], (8 * MIB, MIB), value));
    for _ in 0..20 {
        (0..10).for_each(|_| graphs.iter_mut().for_each(|(graph, _)| graph.launch().unwrap()));
        graphs.iter().zip(1..).for_each(|((_, kept), value)| assert_all(&kept.to_vec().unwrap(), value));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn graphs_fit_a_reserved_arena_together_and_leave_its_reserve() {
    let rig = Rig::new();
    let [stream, side, _] = &rig.streams;
    let arena = DeviceArenaAlloc::builder(rig.device).limit(256 * MIB).reserve(256 * MIB).build().unwrap();
    for _ in 0..2 {
        let graphs: Vec<_> =
            (1..=10).map(|value| chain(&rig, &arena, [stream, side], (8 * MIB, 100), value)).collect();
        for ((mut graph, kept), value) in graphs.into_iter().zip(1..) {
            graph.launch().unwrap();
            assert_all(&kept.to_vec().unwrap(), value);
            assert_eq!(arena.stats().reserved, 256 * MIB);
        }
    }
    drop(zeroed(&arena, 48 * MIB, side));
    assert_eq!(arena.stats().reserved, 256 * MIB);
}

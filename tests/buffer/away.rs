//! A kernel may take a buffer on any stream, as it may a `CudaSlice`.

use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
};

use cuda_allocator::{Device, Error, IntoDevice, cudarc::driver::PushKernelArg};

use crate::{
    graphs::graph,
    support::gpu::{GRID, Kernels, Rig, assert_all, filled, on_device, zeroed},
};

const LEN: usize = 100_000;

#[test]
#[ignore = "needs a GPU"]
fn its_result_is_waited_for_and_its_memory_is_not_reused_early() {
    let rig = Rig::new();
    let untracked = Device::cuda(0).unwrap();
    // SAFETY: the context has no `CudaSlice`.
    unsafe { untracked.context().unwrap().disable_event_tracking() };
    let (home, context) = (&rig.streams[0], rig.context());
    let others = [
        rig.streams[1].clone(),
        context.default_stream(),
        untracked.context().unwrap().new_stream().unwrap(),
    ];
    with_each!(alloc in rig {
        for away in &others {
            let mut xs = zeroed(alloc, LEN, home);
            let gate = rig.gate(away);
            rig.kernels.add(away, &mut xs, LEN, 7);
            assert_eq!(xs.is_ready(), Ok(false));
            assert_all(&gate.open_during(|| xs.to_vec().unwrap()), 7);

            let gate = rig.gate(away);
            rig.kernels.add(away, &mut xs.slice_mut(..).unwrap(), LEN, 7);
            drop(xs);
            let next = zeroed(alloc, LEN, home);
            gate.open();
            away.synchronize().unwrap();
            assert_all(&next.into_host().unwrap(), 0);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn it_follows_the_homes_work_and_a_write_follows_its_read() {
    let rig = Rig::new();
    let [home, away, third] = &rig.streams;
    with_each!(alloc in rig {
        let (mut xs, mut seen) = (zeroed(alloc, LEN, home), zeroed(alloc, LEN, third));
        let (first, second) = (rig.gate(home), rig.gate(away));
        home.memset_zeros(&mut xs).unwrap();
        rig.kernels.add(home, &mut xs, LEN, 1);
        // SAFETY: the arguments match the kernel.
        unsafe { away.launch_builder(rig.kernels.get("copy")).arg(&mut seen).arg(&xs).arg(&LEN).launch(GRID) }.unwrap();
        rig.kernels.add(home, &mut xs, LEN, 1);
        first.open();
        second.open();
        assert_all(&seen.into_host().unwrap(), 1);
        assert_all(&xs.into_host().unwrap(), 2);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn maps_shards_and_shared_arrays_are_ordered_too() {
    let rig = Rig::new();
    let [home, second, away] = &rig.streams;
    let own = [home.clone(), second.clone()];
    with_each!(alloc in rig {
        let mut map = alloc.hash_map();
        map.insert(1u32, 10u32);
        let (mut map, keys) = (map.into_device(home).unwrap(), on_device(alloc, 1, 1, away));
        let (mut found, gate) = (zeroed(alloc, 4, away), rig.gate(away));
        let mut look_up = away.launch_builder(rig.kernels.get("look_up_u32_u32"));
        // SAFETY: the arguments match the kernel, which writes two words of 64 bits.
        unsafe { look_up.arg(&mut map).arg(&keys).arg(&mut found).arg(&1usize).launch(GRID) }.unwrap();
        assert_eq!(gate.open_during(|| map.into_host().unwrap())[&1], 11);

        let (mut shards, gate) = (filled(alloc, LEN, 1).split_across(&own).unwrap(), rig.gate(away));
        for mut shard in shards.iter_mut() {
            let len = shard.len();
            rig.kernels.add(away, &mut shard, len, 1);
        }
        assert_all(&gate.open_during(|| shards.join().unwrap()), 2);
    });
    with_each!(alloc in rig.[pinned, managed] {
        let (shared, gate) = (filled(alloc, LEN, 1).share(&own).unwrap(), rig.gate(away));
        // SAFETY: the arguments match the kernel.
        unsafe { away.launch_builder(rig.kernels.get("add")).arg(&shared).arg(&LEN).arg(&1u32).launch(GRID) }.unwrap();
        assert_all(&gate.open_during(|| shared.join().unwrap()), 2);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn hundreds_of_streams_may_read_before_a_write() {
    let rig = Rig::new();
    let home = &rig.streams[0];
    let streams = Vec::from_iter((0..200).map(|_| rig.context().new_stream().unwrap()));
    let (mut xs, mut seen) = (
        on_device(&rig.arena, LEN, 1, home),
        Vec::from_iter(streams.iter().map(|it| zeroed(&rig.arena, LEN, it))),
    );
    let mut gate = None;
    for (index, (stream, seen)) in streams.iter().zip(&mut seen).enumerate() {
        if index == 150 {
            gate = Some(rig.gate(stream));
        }
        // SAFETY: the arguments match the kernel.
        unsafe { stream.launch_builder(rig.kernels.get("copy")).arg(seen).arg(&xs).arg(&LEN).launch(GRID) }
            .unwrap();
    }
    gate.unwrap().open_during(|| rig.kernels.add(home, &mut xs, LEN, 1));
    seen.into_iter().for_each(|seen| assert_all(&seen.into_host().unwrap(), 1));
    assert_all(&xs.into_host().unwrap(), 2);
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_orders_its_kernels_on_other_streams() {
    const LONG: usize = 16 << 20;
    let rig = Rig::new();
    let [home, second, third] = &rig.streams;
    let mut xs = zeroed(&rig.arena, LONG, home);
    let (mut step, ()) = graph(home, || {
        [second, third, home].into_iter().for_each(|stream| rig.kernels.add(stream, &mut xs, LONG, 1));
        third.memset_zeros(&mut xs.slice_mut(LONG - 100..).unwrap()).unwrap();
        rig.kernels.add(second, &mut xs, LONG, 1);
    });
    step.launch().unwrap();
    let xs = xs.into_host().unwrap();
    assert_all(&xs[..LONG - 100], 4);
    assert_all(&xs[LONG - 100..], 1);
}

#[test]
#[ignore = "needs a GPU"]
fn other_threads_calls_neither_upset_the_order_nor_take_a_refusal() {
    let rig = Rig::new();
    let ([home, away, _], default) = (&rig.streams, &rig.context().default_stream());
    let (mut xs, is_over, context) = (zeroed(&rig.arena, LEN, home), AtomicBool::new(false), rig.context());
    let add = rig.kernels.get("add");
    thread::scope(|scope| {
        let bystander = scope.spawn(|| {
            (0..100_000_000).take_while(|_| !is_over.load(SeqCst)).try_for_each(|_| context.bind_to_thread())
        });
        [home, away]
            .into_iter()
            .cycle()
            .take(2000)
            .for_each(|stream| rig.kernels.add(stream, &mut xs, LEN, 1));
        let (_, ran) = graph(home, || {
            let launch = |_: &u32| {
                // SAFETY: the arguments match the kernel.
                unsafe { default.launch_builder(add).arg(&mut xs).arg(&LEN).arg(&1u32).launch(GRID) }.is_ok()
            };
            (0..2000).filter(launch).count()
        });
        is_over.store(true, SeqCst);
        assert_eq!((ran, bystander.join().unwrap()), (0, Ok(())));
    });
    assert!(matches!(rig.arena.last_error(), Some(Error::Capturing { .. })));
    assert_all(&xs.into_host().unwrap(), 2000);
}

#[test]
#[ignore = "needs a GPU"]
fn another_context_is_ordered_where_it_reaches_the_memory_and_refused_elsewhere() {
    let rig = Rig::new();
    let (home, other) = (&rig.streams[0], rig.other_device());
    let (away, kernels) = (other.context().unwrap().new_stream().unwrap(), Kernels::load(&other));
    let (mut xs, mut ys) = (zeroed(&rig.pinned, LEN, home), zeroed(&rig.arena, LEN, home));
    let gate = rig.gate(home);
    home.memset_zeros(&mut xs).unwrap();
    kernels.add(&away, &mut xs, LEN, 7);
    gate.open();
    assert_all(xs.wait().unwrap(), 7);
    let mut add = away.launch_builder(kernels.get("add"));
    // SAFETY: the arguments match the kernel.
    let launched = unsafe { add.arg(&mut ys).arg(&LEN).arg(&1u32).launch(GRID) };
    assert!(launched.is_err());
    assert!(matches!(rig.arena.last_error(), Some(Error::WrongDevice { .. })));
}

#[test]
#[ignore = "needs a GPU"]
fn other_threads_read_a_buffer_while_its_home_keeps_capturing() {
    let rig = Rig::new();
    let ([home, away, _], arena, copy) = (&rig.streams, &rig.arena, rig.kernels.get("copy"));
    let (mut weights, mut counter) = (zeroed(arena, LEN, home), zeroed(arena, 1, home));
    let gate = rig.gate(home);
    rig.kernels.add(home, &mut weights, LEN, 7);
    let read = |by_kernel: bool| {
        let mut seen = zeroed(arena, LEN, away);
        if by_kernel {
            // SAFETY: the arguments match the kernel.
            unsafe { away.launch_builder(copy).arg(&mut seen).arg(&weights).arg(&LEN).launch(GRID) }.unwrap();
        } else {
            away.memcpy_dtod(&weights, &mut seen).unwrap();
        }
        seen
    };
    let (_, seen) =
        graph(home, || thread::scope(|scope| scope.spawn(|| [true, false].map(read)).join().unwrap()));
    gate.open();
    seen.into_iter().for_each(|seen| assert_all(&seen.into_host().unwrap(), 7));

    let mut captures = 0;
    thread::scope(|scope| {
        let reader =
            scope.spawn(|| (0..3000).for_each(|turn| assert_all(&read(turn % 2 == 0).to_vec().unwrap(), 7)));
        while !reader.is_finished() {
            graph(home, || rig.kernels.add(home, &mut counter, 1, 1)).0.launch().unwrap();
            captures += 1;
        }
    });
    assert_eq!(counter.to_vec().unwrap(), [captures]);
}

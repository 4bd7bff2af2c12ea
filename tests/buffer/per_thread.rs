//! The per-thread stream is another stream on every thread, and a buffer can change threads.

use std::{sync::mpsc, thread};

use cuda_allocator::{Error, PinnedAlloc, cudarc::driver::PushKernelArg};

use crate::{
    graphs::graph,
    support::gpu::{GRID, Rig, assert_all, filled, on_device, zeroed},
};

const LEN: usize = 1 << 20;

fn on_another_thread<T: Send>(action: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(action).join().unwrap())
}

#[test]
#[ignore = "needs a GPU"]
fn on_its_own_thread_it_is_a_stream_like_any_other() {
    let rig = Rig::new();
    let (stream, other) = (&rig.context().per_thread_stream(), &rig.streams[0]);
    with_each!(alloc in rig {
        let mut xs = on_device(alloc, LEN, 1, stream);
        let (mut step, ()) = graph(stream, || rig.kernels.add(stream, &mut xs, LEN, 1));
        let gate = rig.gate(stream);
        step.launch().unwrap();
        assert_eq!(xs.is_ready(), Ok(false));
        xs.move_to(other).unwrap();
        rig.kernels.add(other, &mut xs, LEN, 1);
        xs.move_to(stream).unwrap();
        gate.open();
        assert!(matches!(on_another_thread(|| step.launch()), Err(Error::PerThreadStream { .. })));
        assert_all(&xs.into_host().unwrap(), 3);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn another_threads_uses_are_ordered_both_ways() {
    let rig = Rig::new();
    let (stream, kernels) = (&rig.context().per_thread_stream(), rig.kernels);
    let (mut xs, twos) = (on_device(&rig.pinned, LEN, 1, stream), on_device(&rig.arena, LEN, 2, stream));
    let gate = rig.gate(stream);
    xs.copy_from(&twos).unwrap();
    assert!(matches!(on_another_thread(|| xs.is_ready()), Err(Error::PerThreadStream { .. })));
    let (rig, (give, take), (finish, finished)) = (&rig, mpsc::channel(), mpsc::channel::<()>());
    let mut xs = thread::scope(|scope| {
        scope.spawn(move || {
            let mut add = stream.launch_builder(kernels.get("add"));
            add.arg(&mut xs).arg(&LEN).arg(&1u32);
            let second_gate = rig.gate(stream);
            // SAFETY: the arguments match the kernel.
            unsafe { add.launch(GRID) }.unwrap();
            give.send((xs, second_gate)).unwrap();
            let _ = finished.recv();
            // The driver can hang when a thread ends with work on its stream.
            stream.synchronize().unwrap();
        });
        let (mut xs, second_gate) = gate.open_during(|| take.recv().unwrap());
        second_gate.open_during(|| assert_all(xs.wait().unwrap(), 3));
        drop(finish);
        xs
    });

    let gate = rig.gate(stream);
    kernels.add(stream, &mut xs, LEN, 1);
    gate.open_during(|| on_another_thread(|| assert_all(xs.wait().unwrap(), 4)));
}

#[test]
#[ignore = "needs a GPU"]
fn one_threads_dropped_buffer_does_not_go_straight_to_another() {
    let rig = Rig::new();
    let stream = &rig.context().per_thread_stream();
    let pinned = PinnedAlloc::builder(rig.device).limit(4 * LEN).build().unwrap();
    for by_cpu in [false, true] {
        let mut xs = on_device(&pinned, LEN, 1, stream);
        let gate = rig.gate(stream);
        rig.kernels.add(stream, &mut xs, LEN, 1);
        drop(xs);
        let take = || {
            if by_cpu { filled(&pinned, LEN, 0) } else { zeroed(&pinned, LEN, stream).into_host().unwrap() }
        };
        let zeroes = gate.open_during(|| on_another_thread(take));
        stream.synchronize().unwrap();
        assert_all(&zeroes, 0);
    }
}

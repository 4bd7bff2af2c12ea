//! A pool gives memory back before it grows. That must not stall a buffer for the GPU, nor spoil a capture.

use cuda_allocator::{CudaAlloc, OnDevice, collections::Vec, ext::AllocExt};

use crate::{
    capture::capture,
    rig::{Rig, assert_all, on_device},
};

const MIB: usize = 1 << 20;
/// Each is too large for those before it, which are then the pool's surplus.
const SIZES: [usize; 3] = [20 * MIB, 30 * MIB, 40 * MIB];

fn grow_and_give_back(alloc: &impl CudaAlloc) {
    SIZES.into_iter().for_each(|size| drop(alloc.try_zeroed_vec::<u8>(size).unwrap()));
    assert!(alloc.stats().reserved < 70 * MIB && alloc.last_error().is_none(), "{}", alloc.stats());
}

#[test]
#[ignore = "needs a GPU"]
fn zeroed_does_not_wait_for_a_kernel_in_order_to_give_memory_back() {
    let rig = Rig::new();
    let [busy, stream, _] = &rig.streams;
    with_each!(alloc in rig {
        drop(OnDevice::<Vec<u8, _>>::zeroed(alloc, 1, stream).unwrap());
        drop(alloc.try_zeroed_vec::<u8>(SIZES[1]).unwrap());
        let gate = rig.gate(busy);
        let _buffer = OnDevice::<Vec<u8, _>>::zeroed(alloc, SIZES[2], stream).unwrap();
        gate.open();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn an_arena_gives_memory_back_without_waiting_for_a_kernel() {
    let rig = Rig::new();
    let gate = rig.gate(&rig.streams[0]);
    grow_and_give_back(&rig.arena);
    gate.open();
}

#[test]
#[ignore = "needs a GPU"]
fn giving_memory_back_spoils_no_capture() {
    let rig = Rig::new();
    let stream = &rig.streams[0];
    with_each!(alloc in rig {
        let mut xs = on_device(alloc, 100, 1, stream);
        let graph = capture(stream, || {
            rig.kernels.add(stream, &mut xs, 100, 2);
            grow_and_give_back(alloc);
        });
        graph.launch().unwrap();
        assert_all(&xs.into_host().unwrap(), 3);
    });
}

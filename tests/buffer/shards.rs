//! One array on several streams, and in a second context that stands in for another GPU.

use cuda_allocator::{
    Backing, Device, IntoDevice, OnDevice,
    collections::Vec,
    cudarc::driver::{DevicePtr, PushKernelArg},
};

use crate::support::gpu::{GRID, Kernels, Rig, assert_all, filled, on_device};

#[test]
#[ignore = "needs a GPU"]
fn shards_tile_the_array_and_join_waits_for_each() {
    let rig = Rig::new();
    with_each!(alloc in rig {
        for (len, held) in [(0, 0), (2, 0), (50_000, 1), (7_000_001, 2)] {
            let mut shards = filled(alloc, len, 1).split_across(&rig.streams).unwrap();
            let (gate, mut expected) = (rig.gate(&rig.streams[held]), std::vec::Vec::new());
            for ((mut shard, stream), amount) in shards.iter_mut().zip(&rig.streams).zip(1..) {
                let range = shard.range();
                assert_eq!((shard.stream(), range.start), (stream, expected.len()));
                if alloc.backing() == Backing::Managed && range.start > 0 && !range.is_empty() {
                    let page = if len > 1 << 22 { 2 << 20 } else { 64 << 10 };
                    assert_eq!(shard.device_ptr(stream).0 % page, 0);
                }
                rig.kernels.add(stream, &mut shard, range.len(), amount);
                expected.resize(range.end, 1 + amount);
            }
            assert_eq!(expected.len(), len);
            gate.open_during(|| assert!(shards.join().unwrap()[..] == expected[..]));
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn two_contexts_write_one_array() {
    let rig = Rig::new();
    let other = rig.other_device();
    Device::can_share_managed(&[rig.device.clone(), other.clone()]).unwrap();
    let (kernels, len) = ([rig.kernels, &Kernels::load(&other)], 100_000);
    let streams = [rig.streams[0].clone(), other.context().unwrap().new_stream().unwrap()];
    with_each!(alloc in rig.[pinned, managed] {
        let mut shards = filled(alloc, len, 1).split_across(&streams).unwrap();
        for (i, mut shard) in shards.iter_mut().enumerate() {
            let len = shard.len();
            kernels[i].add(&streams[i], &mut shard, len, 1);
        }
        let shared = shards.join().unwrap().share(&streams).unwrap();
        let gate = rig.gate(&streams[0]);
        for (i, amount) in [(0usize, 10u32), (1, 20)] {
            let mut launch = streams[i].launch_builder(kernels[i].get("add_interleaved"));
            // SAFETY: each of the two streams writes its own half of the indices below `len`.
            unsafe { launch.arg(&shared).arg(&len).arg(&i).arg(&2usize).arg(&amount).launch(GRID) }.unwrap();
        }
        gate.open_during(|| assert!(shared.join().unwrap().chunks(2).all(|pair| pair == [12, 22])));

        let mut moving = on_device(alloc, len, 1, &streams[0]);
        let gate = rig.gate(&streams[0]);
        streams[0].memset_zeros(&mut moving).unwrap();
        moving.move_to(&streams[1]).unwrap();
        kernels[1].add(&streams[1], &mut moving, len, 3);
        gate.open();
        assert_all(&moving.into_host().unwrap(), 3);
        let zeroed = OnDevice::<Vec<u32, _>>::zeroed(alloc, len, &streams[1]).unwrap();
        assert_all(&zeroed.into_host().unwrap(), 0);
        assert_eq!(alloc.last_error(), None);
    });
}

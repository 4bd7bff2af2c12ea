//! std's own `Vec` and `Box`.

use cuda_allocator::{IntoDevice, OnDevice, ext::StdVecExt};

use crate::support::gpu::{Rig, assert_all};

#[test]
#[ignore = "needs a GPU"]
fn vectors_and_boxes_make_the_round_trip() {
    let rig = Rig::new();
    let stream = &rig.streams[0];
    with_each!(alloc in rig {
        let mut xs = Vec::with_capacity_in(2000, alloc);
        xs.resize(1000, 1u32);
        let mut xs = xs.into_device(stream).unwrap();
        rig.kernels.add(stream, &mut xs, 1000, 2);
        let mut xs = xs.into_host().unwrap().into_boxed_slice().into_device(stream).unwrap();
        rig.kernels.add(stream, &mut xs, 1000, 4);
        assert_all(&stream.clone_dtoh(&xs).unwrap(), 7);

        let mut x = Box::new_in(1u32, alloc.clone()).into_device(stream).unwrap();
        rig.kernels.add(stream, &mut x, 1, 8);
        assert_eq!(*x.into_host().unwrap(), 9);

        let mut zeroes = OnDevice::zeroed(alloc, 1000, stream).unwrap();
        zeroes.copy_from(&xs).unwrap();
        assert_all(&zeroes.into_host().unwrap(), 7);

        drop(xs);
        stream.synchronize().unwrap();
        assert_eq!(alloc.stats().in_use, 0);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn vectors_are_split_shared_and_waited_for() {
    let rig = Rig::new();
    with_each!(alloc in rig.[pinned, managed] {
        let mut shards = alloc.try_copy_slice(&[1u32; 3000]).unwrap().into_std().split_across(&rig.streams).unwrap();
        for (mut shard, stream) in shards.iter_mut().zip(&rig.streams) {
            stream.memset_zeros(&mut shard).unwrap();
        }
        let xs = shards.join().unwrap().share(&rig.streams).unwrap().join().unwrap();
        let mut xs = xs.into_device(&rig.streams[0]).unwrap();
        rig.kernels.add(&rig.streams[0], &mut xs, 3000, 2);
        assert_all(xs.wait().unwrap(), 2);
    });
}

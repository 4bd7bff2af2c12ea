//! Kernels find what `get` finds, and their updates come back.

use std::{fmt::Debug, ops::Add};

use cuda_allocator::{
    CudaAlloc, DeviceHashMap, DeviceKey, IntoDevice, OnDevice, bytemuck::Pod, collections::Vec,
    cudarc::driver::PushKernelArg,
};

use crate::support::gpu::{GRID, Rig};

fn check<K: DeviceKey, V, A: CudaAlloc>(
    rig: &Rig,
    kernel: &str,
    empty: DeviceHashMap<K, V, A>,
    key: fn(usize) -> K,
) where
    V: Pod + Debug + PartialEq + Add<Output = V> + From<u8> + Into<u64>,
{
    let stream = &rig.streams[0];
    // Removing from a full table leaves tombstones.
    for (len, remove_every) in
        [0, 1, 3, 7, 14, 28, 28_672].into_iter().flat_map(|len| [(len, 0), (len, 1), (len, 3)])
    {
        let mut map = empty.clone();
        map.extend((0..len).map(|i| (key(i), V::from((i % 200) as u8))));
        let capacity = map.capacity();
        (0..len)
            .filter(|i| i.checked_rem(remove_every) == Some(0))
            .for_each(|i| assert!(map.remove(&key(i)).is_some()));
        assert!(len < 1000 || remove_every == 0 || map.capacity() < capacity, "no tombstones");

        let (before, count) = (map.clone(), 2 * len + 10);
        let keys: std::vec::Vec<K> = (0..count).map(key).collect();
        let probes = rig.arena.try_copy_slice(&keys).unwrap().into_device(stream).unwrap();
        let mut found = OnDevice::<Vec<u64, _>>::zeroed(&rig.arena, count + 1, stream).unwrap();
        let mut map = map.into_device(stream).unwrap();
        let mut launch = stream.launch_builder(rig.kernels.get(kernel));
        // SAFETY: the kernel has the map's types, and writes only values and `count + 1` results.
        unsafe { launch.arg(&mut map).arg(&probes).arg(&mut found).arg(&count).launch(GRID) }.unwrap();

        let expected = keys.iter().map(|key| before.get(key).map_or(u64::MAX, |&value| value.into()));
        assert!(
            found.into_host().unwrap().into_iter().eq(expected.chain([before.len() as u64])),
            "{kernel}, {len}"
        );
        let mut map = map.into_host().unwrap();
        assert!(
            keys.iter().all(|key| map.get(key).copied() == before.get(key).map(|&value| value + V::from(1)))
        );
        assert_eq!(map.insert(key(count), V::from(9)), None);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn hits_misses_tombstones_padding_and_the_empty_map_agree_with_get() {
    let rig = Rig::new();
    with_each!(alloc in rig {
        check::<u32, u32, _>(&rig, "look_up_u32_u32", alloc.hash_map(), |i| (i as u32) << 12);
        check::<i16, u64, _>(&rig, "look_up_i16_u64", alloc.hash_map(), |i| (i as i16).wrapping_neg());
        check::<i64, u8, _>(&rig, "look_up_i64_u8", alloc.hash_map(), |i| -7 * i as i64);
    });
}

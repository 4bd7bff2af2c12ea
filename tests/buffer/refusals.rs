//! Bad input gives an error that names the cause, and loses nothing.

use cuda_allocator::{Device, DeviceArenaAlloc, Error, IntoDevice, OnDevice, PinnedAlloc, collections::Vec};

use crate::support::gpu::{Rig, assert_all, filled, on_device};

#[test]
fn a_handoff_from_the_host_is_refused_before_its_streams_are_looked_at() {
    let alloc = PinnedAlloc::new(&Device::host()).unwrap();
    let refused = filled(&alloc, 10, 1).try_split_across(&[]).unwrap_err();
    assert!(matches!(refused.error, Error::NeedsGpu { .. }));
    assert_eq!(refused.to_string(), refused.error.to_string());
    assert_all(&refused.collection, 1);
    assert!(matches!(refused.collection.share(&[]), Err(Error::NeedsGpu { .. })));
    assert_eq!(alloc.stats().in_use, 0);
}

#[test]
fn the_host_has_no_stream() {
    assert!(matches!(Device::host().default_stream(), Err(Error::NeedsGpu { .. })));
}

#[test]
#[ignore = "needs a GPU"]
fn the_host_device_is_refused() {
    let rig = Rig::new();
    let (alloc, stream) = (DeviceArenaAlloc::new(&Device::host()).unwrap(), &rig.streams[0]);
    for len in [0, 10] {
        assert!(matches!(filled(&alloc, len, 1).into_device(stream), Err(Error::NeedsGpu { .. })));
        assert!(matches!(OnDevice::<Vec<u8, _>>::zeroed(&alloc, len, stream), Err(Error::NeedsGpu { .. })));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn shards_refuse_the_per_thread_stream_and_no_streams() {
    let rig = Rig::new();
    let (home, per_thread) = (&rig.streams[0], rig.context().per_thread_stream());
    with_each!(alloc in rig {
        let refused = filled(alloc, 10, 1).try_split_across(&[home.clone(), per_thread.clone()]).unwrap_err();
        assert!(matches!(refused.error, Error::PerThreadStream { .. }));
        let refused = refused.collection.try_split_across(&[]).unwrap_err();
        assert!(matches!(refused.error, Error::NoStreams { .. }));
        assert_all(&refused.collection, 1);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn an_arena_refuses_a_stream_of_another_context() {
    let rig = Rig::new();
    let away = rig.other_device().default_stream().unwrap();
    let refused = filled(&rig.arena, 10, 1).try_into_device(&away).unwrap_err();
    assert!(matches!(refused.error, Error::WrongDevice { .. }));
    assert_all(&refused.collection, 1);
    assert!(matches!(OnDevice::<Vec<u8, _>>::zeroed(&rig.arena, 1, &away), Err(Error::WrongDevice { .. })));
    assert!(matches!(
        on_device(&rig.arena, 1, 1, &rig.streams[0]).move_to(&away),
        Err(Error::WrongDevice { .. })
    ));
}

#[test]
#[ignore = "needs a GPU"]
fn zeroed_reports_overflow_and_the_limit() {
    let rig = Rig::new();
    let arena = DeviceArenaAlloc::builder(rig.device).limit(4 << 20).build().unwrap();
    let zeroed = |len| OnDevice::<Vec<u32, _>>::zeroed(&arena, len, &rig.streams[0]);
    assert!(matches!(zeroed(usize::MAX / 2), Err(Error::SizeOverflow { element_size: 4, .. })));
    assert!(matches!(zeroed(2 << 20), Err(Error::LimitReached { .. })));
    assert_all(&zeroed(1 << 20).unwrap().into_host().unwrap(), 0);
}

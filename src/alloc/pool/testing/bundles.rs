//! Many blocks that are freed together behind one fence.

use std::{
    alloc::Layout,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use super::mocks::{MIB, Regions, Rig, Stream};
use crate::alloc::pool::{Bundle, Fence, RangeState};

fn free_together(rig: &Rig, sizes: &[usize], fence: Arc<dyn Fence>) {
    let mut bundle = Bundle::with_capacity(sizes.len()).unwrap();
    for block in sizes.iter().map(|&size| rig.take(size).unwrap()) {
        bundle.push(block.pointer(), block.layout);
    }
    // SAFETY: the blocks are live, and are not used again.
    unsafe { rig.pool.deallocate_bundle_after(bundle, fence) };
}

#[test]
fn bundles_wait_for_their_own_fences() {
    let (rig, stream) = (Rig::new(Regions::Segments, 64 * MIB), Stream::new(1));
    let first = stream.fence();
    free_together(&rig, &[10, 0, 64, 3 * MIB], first.clone());
    free_together(&rig, &[0], first.clone());
    free_together(&rig, &[16; 1000], first);
    free_together(&rig, &[MIB], stream.unrecorded_fence());
    let (stats, recorded) = (rig.pool.stats(), 16 + 64 + 3 * MIB + 16_000);
    assert_eq!((stats.in_use, stats.waiting), (0, recorded + MIB));
    assert_eq!(rig.pool.available(), 64 * MIB - recorded);
    stream.advance(1);
    assert_eq!((rig.pool.stats().waiting, stream.waits.load(SeqCst)), (MIB, 0));
    rig.assert_drains();
}

#[test]
fn small_blocks_with_large_alignments_return_too() {
    let (rig, stream) = (Rig::new(Regions::Segments, 64 * MIB), Stream::new(1));
    let mut bundle = Bundle::default();
    for align in (4..=21).map(|power| 1 << power) {
        let layout = Layout::from_size_align(24, align).unwrap();
        bundle.push(rig.pool.allocate(layout).unwrap(), layout);
    }
    // SAFETY: the blocks are live, and are not used again.
    unsafe { rig.pool.deallocate_bundle_after(bundle, stream.fence()) };
    assert_eq!(rig.pool.snapshot().bytes(RangeState::Waiting), rig.pool.stats().waiting);
    rig.assert_drains();
}

#[test]
fn a_streams_own_requests_return_a_bundle_that_has_passed() {
    let (rig, stream) = (Rig::new(Regions::Segments, 64 * MIB), Stream::new(1));
    free_together(&rig, &[100; 10], stream.fence());
    stream.advance(1);
    rig.take_on(5000, &stream).unwrap();
    assert!(rig.pool.growth.deferred.is_empty());
}

#[test]
fn a_request_at_the_limit_waits_for_a_bundle() {
    let (rig, stream) = (Rig::new(Regions::Segments, 2 * MIB), Stream::new(1));
    free_together(&rig, &[1000; 1500], stream.fence());
    assert!(rig.take_on(2 * MIB, &stream).is_ok());
    assert_eq!(stream.waits.load(SeqCst), 1);
}

#[test]
fn a_bundle_outlasts_the_other_blocks_of_its_batch() {
    let (rig, stream) = (Rig::new(Regions::Segments, 64 * MIB), Stream::new(1));
    let (block, fence) = (rig.take(MIB).unwrap(), stream.fence());
    let address = block.address;
    rig.free_after(block, fence.clone());
    free_together(&rig, &[MIB], fence);
    let taken_back = rig.take_on(MIB, &stream).unwrap();
    assert_eq!((taken_back.address, rig.pool.stats().waiting), (address, MIB));
    rig.free(taken_back);
    rig.assert_drains();
}

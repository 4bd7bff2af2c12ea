//! Frees that wait for a stream.

use std::sync::{Arc, Mutex, atomic::Ordering::SeqCst};

use super::mocks::{Block, MIB, MockFence, Regions, Rig, Stream, bytes, injected};
use crate::{error::Result, order::Fence};

#[test]
fn a_block_is_reused_only_after_its_fence() {
    for size in [100, 100_000, 2 * MIB] {
        let (rig, stream) = (Rig::new(Regions::Segments, 64 * MIB), Stream::new(1));
        let block = rig.take(size).unwrap();
        let address = block.address;
        rig.free_after(block, stream.fence());
        assert_ne!(rig.take(size).unwrap().address, address);
        assert!(rig.pool.stats().waiting >= size);
        stream.advance(1);
        assert!((0..300).any(|_| rig.take(size).unwrap().address == address));
        assert_eq!((rig.pool.stats().waiting, stream.waits.load(SeqCst)), (0, 0));
    }
}

#[test]
fn a_stuck_stream_holds_up_no_other() {
    let rig = Rig::new(Regions::Segments, 64 * MIB);
    let streams = [0, 0, 1, 2].map(Stream::new);
    for stream in streams.iter().chain(&streams) {
        rig.free_after(rig.take(MIB).unwrap(), stream.fence());
    }
    streams[1].advance(2);
    streams[3].advance(2);
    assert_eq!(rig.pool.stats().waiting, 4 * MIB);
}

#[test]
fn a_request_at_the_limit_waits_for_the_oldest_fences_and_no_more() {
    let rig = Rig::new(Regions::Segments, 6 * MIB);
    let streams = [1, 2, 3].map(Stream::new);
    streams.iter().for_each(|stream| rig.free_after(rig.take(2 * MIB).unwrap(), stream.fence()));
    assert!(rig.take(4 * MIB).is_ok());
    assert_eq!(streams.map(|stream| stream.waits.load(SeqCst)), [1, 1, 0]);
}

#[test]
fn a_hopeless_request_does_not_wait() {
    let (rig, stream) = (Rig::new(Regions::Segments, 8 * MIB), Stream::new(1));
    let _charge = rig.pool.charge(4 * MIB).unwrap();
    rig.free_after(rig.take(MIB).unwrap(), stream.fence());
    assert!(rig.take(5 * MIB).is_err() && rig.take(9 * MIB).is_err());
    assert_eq!(stream.waits.load(SeqCst), 0);
}

#[test]
fn temporaries_on_one_stream_neither_wait_nor_grow_the_pool() {
    for regions in [Regions::Segments, Regions::Ranges] {
        let (rig, stream) = (Rig::new(regions, 1024 * MIB), Stream::new(1));
        rig.free_after(rig.take_on(16 * MIB, &stream).unwrap(), stream.fence());
        for round in 1..500 {
            let sizes = [round * 7919 * 131 % (4 * MIB), 64, round * 104_729 % (2 * MIB)];
            for block in sizes.map(|size| rig.take_on(size, &stream).unwrap()) {
                rig.free_after(block, stream.fence());
            }
        }
        assert!(rig.pool.stats().reserved <= 24 * MIB, "{}", rig.pool.stats());
        assert_eq!(stream.waits.load(SeqCst), 0);
        rig.assert_drains();
        assert_eq!(Arc::strong_count(&stream), 1, "a fence was kept");
    }
}

#[test]
fn another_stream_does_not_reuse_a_waiting_block() {
    let (rig, stream) = (Rig::new(Regions::Segments, 64 * MIB), Stream::new(1));
    let block = rig.take(MIB).unwrap();
    let address = block.address;
    rig.free_after(block, stream.fence());
    assert_ne!(rig.take_on(MIB, &Stream::new(2)).unwrap().address, address);
    assert_eq!(rig.take_on(MIB, &stream).unwrap().address, address);
}

#[test]
fn a_failing_fence_keeps_its_block_and_is_reported() {
    let (rig, stream) = (Rig::new(Regions::Segments, 4 * MIB), Stream::new(1));
    let [held, other] = [2 * MIB; 2].map(|size| rig.take(size).unwrap());
    let address = held.address;
    stream.broken.store(true, SeqCst);
    rig.free_after(held, stream.fence());
    assert_eq!(rig.take(MIB), Err(injected()));
    rig.free_after(other, Stream::new(2).fence());
    assert!(rig.take(MIB).is_ok_and(|block| block.address != address));

    let Rig { pool, script } = rig;
    drop(pool);
    assert!(script.lock().unwrap().held.iter().any(|region| region.host == address));
}

#[test]
fn the_last_handle_waits_for_every_fence() {
    let (rig, stream) = (Rig::new(Regions::Ranges, 8 * MIB), Stream::new(1));
    let fence = stream.fence();
    rig.free_after(rig.take(1).unwrap(), fence.clone());
    let Rig { pool, script } = rig;
    drop(pool);
    assert!(fence.is_done() && script.lock().unwrap().held.is_empty());
}

#[test]
fn empty_and_refused_requests_take_no_waiting_block() {
    let (rig, stream) = (Rig::new(Regions::Ranges, 64 * MIB), Stream::new(1));
    rig.free_after(rig.take(8 * MIB).unwrap(), stream.fence());
    assert_eq!(rig.take_on(0, &stream).unwrap().address, 1);
    assert!(rig.pool.allocate_on(bytes(1).align_to(4 * MIB).unwrap(), Some(stream.id)).is_err());
    assert_eq!(rig.pool.stats().waiting, 8 * MIB);
}

#[test]
fn touching_blocks_of_one_stream_are_joined_into_one() {
    let (rig, stream) = (Rig::new(Regions::Ranges, 64 * MIB), Stream::new(1));
    let blocks = [2 * MIB; 4].map(|size| rig.take(size).unwrap());
    let address = blocks[0].address;
    blocks.into_iter().rev().for_each(|block| rig.free_after(block, stream.fence()));
    let joined = rig.take_on(5 * MIB, &stream).unwrap();
    assert_eq!((joined.address, rig.pool.stats().waiting), (address, 3 * MIB));
    let last = joined.pointer().as_ptr().wrapping_add(5 * MIB - 1);
    assert_eq!(rig.pool.block_of(last), Ok((joined.pointer(), 5 * MIB)));
}

/// Were it to wait for later frees too, a busy thread could keep it from ever returning.
#[test]
fn trim_waits_only_for_the_frees_before_it() {
    struct FreesAnother(Rig, Mutex<Option<(Block, Arc<MockFence>)>>);
    impl Fence for FreesAnother {
        fn has_passed(&self) -> Result<bool> {
            Ok(false)
        }

        fn wait(&self) -> Result<()> {
            let (block, fence) = self.1.lock().unwrap().take().unwrap();
            self.0.free_after(block, fence);
            Ok(())
        }

        fn stream(&self) -> Option<u64> {
            None
        }
    }
    let (rig, stream) = (Rig::new(Regions::Segments, 64 * MIB), Stream::new(1));
    let later = Mutex::new(Some((rig.take(2 * MIB).unwrap(), stream.fence())));
    rig.free_after(rig.take(2 * MIB).unwrap(), Arc::new(FreesAnother(rig.clone(), later)));
    assert_eq!((rig.pool.trim(), stream.waits.load(SeqCst)), (2 * MIB, 0));
}

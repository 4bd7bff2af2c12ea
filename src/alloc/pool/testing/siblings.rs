//! Pools that share a budget.

use super::mocks::{BOTH, MIB, Regions, Rig, Stream};
use crate::{
    alloc::memory::{Source, budget::Budget},
    error::Error,
};

/// Pools that may hold 896 MiB together.
fn pools<const COUNT: usize>(regions: Regions) -> [Rig; COUNT] {
    let budget = Budget::private(1024 * MIB);
    [(); COUNT].map(|()| Rig::on(regions, &budget))
}

fn leave_idle(rig: &Rig, count: usize, size: usize) {
    Vec::from_iter((0..count).map(|_| rig.take(size).unwrap())).into_iter().for_each(|block| rig.free(block));
}

#[test]
fn a_pool_gets_the_idle_memory_of_the_others_and_its_own() {
    for (regions, size) in
        BOTH.into_iter().flat_map(|regions| [30_000, MIB, 200 * MIB].map(|size| (regions, size)))
    {
        let rigs = pools::<3>(regions);
        rigs.iter().for_each(|rig| leave_idle(rig, 200 * MIB / size, size));
        assert!(rigs[0].take(896 * MIB).is_ok());
    }
}

#[test]
fn the_others_give_only_what_is_missing_and_nothing_for_a_hopeless_request() {
    let [first, second] = pools(Regions::Ranges);
    leave_idle(&first, 1, 640 * MIB);
    assert!(matches!(second.take(898 * MIB), Err(Error::NotEnoughMemory { .. })));
    assert_eq!(first.source().bytes(), 640 * MIB);
    assert!(second.take(320 * MIB).is_ok());
    assert_eq!(first.source().bytes(), 576 * MIB);
}

#[test]
fn a_reserve_is_not_given_to_another_pool_until_trim() {
    for regions in BOTH {
        let [first, second] = pools(regions);
        first.pool.reserve(300 * MIB).unwrap();
        // The larger block displaces the reserve, which then holds for the memory that took its place.
        for size in [MIB, 800 * MIB] {
            leave_idle(&first, 1, size);
            assert!(second.take(598 * MIB).is_err() && first.source().bytes() >= 300 * MIB);
        }
        first.pool.trim();
        leave_idle(&first, 1, 300 * MIB);
        assert!(second.take(896 * MIB).is_ok());
    }
}

#[test]
fn charges_and_reserves_take_from_the_others_too() {
    let [first, second, third] = pools(Regions::Segments);
    leave_idle(&first, 1, 800 * MIB);
    second.pool.reserve(400 * MIB).unwrap();
    leave_idle(&first, 1, 400 * MIB);
    assert!(third.pool.charge(400 * MIB).is_ok());
}

#[test]
fn a_block_that_the_gpu_still_uses_is_neither_given_nor_waited_for() {
    let ([first, second], stream) = (pools(Regions::Segments), Stream::new(1));
    let fence = stream.fence();
    first.free_after(first.take(800 * MIB).unwrap(), fence.clone());
    assert!(second.take(800 * MIB).is_err() && !fence.is_done());
    stream.advance(1);
    assert!(second.take(800 * MIB).is_ok());
}

#[test]
fn a_sibling_whose_source_fails_keeps_its_memory_and_its_count() {
    let [first, second] = pools(Regions::Segments);
    leave_idle(&first, 1, 800 * MIB);
    first.source().failures = [true].into();
    assert!(second.take(800 * MIB).is_err());
    assert_eq!(first.pool.stats().reserved, 800 * MIB);
    assert!(second.take(800 * MIB).is_ok());
    first.assert_drains();
}

#[test]
fn a_refusal_that_is_not_for_lack_of_memory_costs_the_others_nothing() {
    let budget = Budget::private(1024 * MIB);
    let first = Rig::on(Regions::Segments, &budget);
    let broken = Rig::with(Regions::Segments, 1 << 40, |config| {
        (config.source, config.budget) = (Source::refusing(Error::NoStreams), budget.clone());
    });
    leave_idle(&first, 1, 100 * MIB);
    assert_eq!((broken.take(MIB), first.source().bytes()), (Err(Error::NoStreams), 100 * MIB));
}

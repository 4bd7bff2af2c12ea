//! Where blocks go, and how much the pool takes and gives back.

use std::iter;

use super::mocks::{BOTH, MIB, Regions, Rig, bytes};
use crate::{
    alloc::pool::{PAGE, RangeState},
    error::Error,
};

#[test]
fn a_limit_can_be_used_to_its_end() {
    for (regions, size) in BOTH
        .into_iter()
        .flat_map(|regions| [48_000, 700_000, 5_000_000, 18_399_744].map(|size| (regions, size)))
    {
        let rig = Rig::new(regions, 512 * MIB);
        let count = iter::from_fn(|| rig.take(size).ok()).count();
        let stats = rig.pool.stats();
        assert!(count * size >= 512 * MIB * 94 / 100, "{count} of {size} B in {regions:?}");
        assert!(stats.driver_allocations <= 40, "{stats}");
    }
}

#[test]
fn a_pool_grows_by_half_up_to_a_bound() {
    let rig = Rig::new(Regions::Segments, 1024 * MIB);
    let _charge = rig.pool.charge(100 * MIB).unwrap();
    (0..300).for_each(|_| assert!(rig.take(2 * MIB).is_ok()));
    let steps: Vec<_> = rig.source().held.iter().map(|region| region.len / MIB).collect();
    assert_eq!(steps, [2, 2, 2, 4, 6, 8, 12, 18, 28, 42, 62, 94, 128, 128, 128]);
}

#[test]
fn one_range_maps_only_what_its_free_end_lacks() {
    let rig = Rig::new(Regions::Ranges, 16 * MIB);
    let blocks = [5, 5, 6].map(|size| rig.take(size * MIB).unwrap().address);
    assert_eq!(blocks.map(|address| (address - blocks[0]) / MIB), [0, 5, 10]);
}

#[test]
fn one_range_finds_its_free_end_beyond_a_hole() {
    let rig = Rig::new(Regions::Ranges, 16 * MIB);
    let [first, _second] = [2, 3].map(|size| rig.take(size * MIB).unwrap());
    let address = first.address;
    rig.free(first);
    assert_eq!([11, 2].map(|size| (rig.take(size * MIB).unwrap().address - address) / MIB), [5, 0]);
}

#[test]
fn trim_releases_holes_and_growth_fills_them() {
    let rig = Rig::new(Regions::Ranges, 96 * MIB);
    let [_first, middle, _last] = [32 * MIB; 3].map(|size| rig.take(size).unwrap());
    let address = middle.address;
    rig.free(middle);
    assert_eq!(rig.pool.trim(), 32 * MIB);
    assert_eq!(rig.pool.device_address(address as *const u8), Err(Error::ForeignPointer { address }));
    assert_eq!(rig.take(32 * MIB).unwrap().address, address);
}

#[test]
fn idle_memory_goes_back_only_as_far_as_that_makes_room() {
    let rig = Rig::new(Regions::Segments, 16 * MIB);
    [4 * MIB; 3].map(|size| rig.take(size).unwrap()).into_iter().for_each(|block| rig.free(block));
    let _live = rig.take(1).unwrap();
    assert!(matches!(rig.take(14 * MIB), Err(Error::LimitReached { reserved, .. }) if reserved == 12 * MIB));
    let _large = rig.take(8 * MIB).unwrap();
    assert_eq!((rig.pool.stats().reserved, rig.pool.stats().largest_free), (16 * MIB, 4 * MIB));
}

#[test]
fn a_run_grows_and_shrinks_in_place_until_it_meets_a_neighbour() {
    for regions in BOTH {
        let rig = Rig::new(regions, 64 * MIB);
        rig.pool.reserve(16 * MIB).unwrap();
        let mut block = rig.take(40_000).unwrap();
        let address = block.address;
        for size in [40_001, 300_000, 16 * MIB, 50_000, 2 * MIB] {
            rig.resize(&mut block, bytes(size)).unwrap();
            assert_eq!((block.address, rig.pool.stats().in_use), (address, size));
        }
        assert_eq!(rig.take(2 * MIB).unwrap().address, address + 2 * MIB);
        rig.resize(&mut block, bytes(2 * MIB + 1)).unwrap();
        assert_ne!(block.address, address);
    }
}

#[test]
fn a_slot_stays_within_its_class_and_moves_out_of_it() {
    let rig = Rig::new(Regions::Segments, 64 * MIB);
    let mut block = rig.take(600).unwrap();
    let address = block.address;
    for (size, stays) in [(768, true), (513, true), (512, false)] {
        rig.resize(&mut block, bytes(size)).unwrap();
        assert_eq!(block.address == address, stays);
    }
}

#[test]
fn a_run_that_shrinks_to_the_size_of_a_slot_moves_to_one() {
    let rig = Rig::new(Regions::Segments, 64 * MIB);
    let mut block = rig.take(MIB).unwrap();
    rig.resize(&mut block, bytes(100)).unwrap();
    assert_eq!(rig.pool.snapshot().bytes(RangeState::Used), 112);
}

#[test]
fn a_block_may_be_larger_than_four_gibibytes() {
    let rig = Rig::new(Regions::Segments, 8 << 30);
    let block = rig.take(4097 * MIB).unwrap();
    let last = block.pointer().as_ptr().wrapping_add(4097 * MIB - 1);
    assert_eq!(rig.pool.block_of(last), Ok((block.pointer(), 4097 * MIB)));
    rig.free(block);
    rig.assert_drains();
}

#[test]
fn a_run_at_the_edge_of_one_range_grows_to_the_limit_without_moving() {
    let rig = Rig::new(Regions::Ranges, 64 * MIB);
    let (_small, mut block) = (rig.take(MIB).unwrap(), rig.take(38 * MIB).unwrap());
    let address = block.address;
    rig.resize(&mut block, bytes(63 * MIB)).unwrap();
    assert_eq!(block.address, address);
}

#[test]
fn shrinking_succeeds_in_a_full_pool() {
    let rig = Rig::new(Regions::Segments, 2 * MIB);
    let mut block = rig.take(2 * MIB).unwrap();
    rig.resize(&mut block, bytes(10)).unwrap();
    assert_eq!((rig.pool.stats().largest_free, rig.pool.last_error()), (2 * MIB - PAGE, None));
    rig.free(block);
    rig.assert_drains();
}

#[test]
fn a_slot_shrinks_in_a_full_pool_whatever_its_address() {
    for (from, to) in [(48, 32), (80, 64), (768, 512), (1280, 1024)] {
        let rig = Rig::new(Regions::Segments, 1024 * MIB);
        rig.source().capacity = Some(2 * MIB);
        let [_first, mut block] = [from; 2].map(|size| rig.take(size).unwrap());
        let filler = rig.take(rig.pool.stats().largest_free).unwrap();
        let address = block.address;
        assert!(!address.is_multiple_of(to));
        rig.resize(&mut block, bytes(to)).unwrap();
        let aligned = bytes(to).align_to(to).unwrap();
        assert!(block.address == address && rig.resize(&mut block, aligned).is_err());

        // It is cached as one of the smaller class, whose own slots are better aligned.
        rig.pool.caches.resume_caching();
        [filler, block].into_iter().for_each(|block| rig.free(block));
        assert_eq!(rig.pool.take_cached(aligned), None);
        assert_eq!(rig.take(to).unwrap().address, address);
    }
}

#[test]
fn a_charge_counts_against_the_limit_and_displaces_idle_memory() {
    let rig = Rig::new(Regions::Ranges, 8 * MIB);
    rig.free(rig.take(8 * MIB).unwrap());
    let charge = rig.pool.charge(8 * MIB).unwrap();
    let full = Error::LimitReached {
        requested: 1,
        in_use: 8 * MIB,
        reserved: 8 * MIB,
        limit: 8 * MIB,
        largest_free: 0,
        holders: crate::error::Holders::NONE,
    };
    assert_eq!((rig.pool.charge(1).unwrap_err(), rig.pool.available()), (full, 0));
    drop(charge);
    assert!(rig.take(8 * MIB).is_ok());
}

#[test]
fn only_a_live_block_is_found_from_a_pointer() {
    let rig = Rig::new(Regions::Ranges, 64 * MIB);
    let [run, slot] = [5 * MIB, 20_000].map(|size| rig.take(size).unwrap());
    let find = |address: usize| {
        rig.pool.block_of(address as *const u8).map(|(start, len)| (start.addr().get(), len))
    };
    assert_eq!(find(run.address + 5 * MIB - 1), Ok((run.address, 5 * MIB)));
    assert_eq!(find(slot.address + 19_999), Ok((slot.address, 20_480)));
    let address = slot.address;
    rig.free(slot);
    rig.pool.trim();
    assert_eq!(find(address), Err(Error::ForeignPointer { address }));
}

#[test]
fn the_figures_print_as_a_summary() {
    let rig = Rig::new(Regions::Segments, 3 << 30);
    let _block = rig.take(3 * MIB / 2).unwrap();
    let summary = "1.5 MiB in use (peak 1.5 MiB), 0 B waiting on the GPU, largest free block 512.0 KiB; \
                   2.0 MiB reserved of 3.0 GiB, 1 driver allocation";
    assert_eq!(rig.pool.stats().to_string(), summary);
    assert_eq!(format!("{:?}", rig.pool), "Pool { backing: Host, limit: 3221225472, .. }");
    let map: Vec<_> = rig.pool.snapshot().ranges().iter().map(|range| (range.state, range.len)).collect();
    assert_eq!(map, [(RangeState::Used, 3 * MIB / 2), (RangeState::Free, MIB / 2)]);
}

#[test]
fn the_first_slot_of_a_slab_is_never_taken_for_its_run() {
    let rig = Rig::new(Regions::Segments, 2 * MIB);
    let [mut first, second] = [8192; 2].map(|size| rig.take(size).unwrap());
    let (address, beyond_classes) = (first.address, |size| bytes(size).align_to(8192).unwrap());
    rig.resize(&mut first, beyond_classes(8192)).unwrap();
    assert_eq!(first.address, address);
    rig.resize(&mut first, beyond_classes(40_960)).unwrap();
    assert_ne!(first.address, address);
    [first, second].into_iter().for_each(|block| rig.free(block));
    rig.assert_drains();
}

#[test]
fn a_stretch_ends_with_its_region_even_where_the_next_one_touches_it() {
    let rig = Rig::new(Regions::Ranges, 64 * MIB);
    let start = rig.take(40 * MIB).unwrap().address;
    let border = start + 32 * MIB;
    assert_eq!(rig.pool.caches.central().occupied_stretches(), [start..border, border..start + 40 * MIB]);
}

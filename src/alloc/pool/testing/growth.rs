//! Memory and addresses follow use.

use super::mocks::{BOTH, MIB, Regions, Rig, Stream, bytes};
use crate::alloc::{
    memory::{Source, budget::Budget},
    pool::Config,
};

const GIB: usize = 1 << 30;

/// The most that the pool holds while it serves `sizes`, with the last `overlap` blocks still live.
fn most_held(rig: &Rig, sizes: impl Iterator<Item = usize>, overlap: usize) -> usize {
    let (mut live, mut most) = (std::collections::VecDeque::new(), 0);
    for size in sizes {
        live.push_back(rig.take(size).unwrap());
        most = most.max(rig.source().bytes());
        live.drain(..live.len().saturating_sub(overlap)).for_each(|block| rig.free(block));
    }
    live.into_iter().for_each(|block| rig.free(block));
    most
}

#[test]
fn buffers_that_grow_one_after_another_hold_under_twice_what_is_live() {
    for (regions, overlap, step) in BOTH.into_iter().flat_map(|regions| {
        [(0, 4 * MIB), (1, 4 * MIB), (3, 4 * MIB), (0, 300_000), (1, 37 * MIB + 1)]
            .map(|(overlap, step)| (regions, overlap, step))
    }) {
        let (rig, live) = (Rig::new(regions, 1024 * GIB), (overlap + 1) * 128 * step);
        // The second time, no block sets a record.
        for _ in 0..2 {
            let most = most_held(&rig, (1..=128).map(|count| count * step), overlap);
            assert!(most <= 2 * live, "{most} for {live} in {regions:?}");
        }
    }
}

#[test]
fn an_earlier_peak_in_small_segments_does_not_let_growing_buffers_pile_up() {
    let rig = Rig::new(Regions::Segments, 1024 * GIB);
    Vec::from_iter((0..300).map(|_| rig.take(2 * MIB).unwrap()))
        .into_iter()
        .for_each(|block| rig.free(block));
    assert!(most_held(&rig, (1..=128).map(|count| count * 4 * MIB), 0) <= 1200 * MIB);
}

#[test]
fn small_survivors_do_not_keep_every_grown_buffers_segment() {
    for (regions, survivor) in
        BOTH.into_iter().flat_map(|regions| [100, 70_000, MIB + 1].map(|size| (regions, size)))
    {
        let rig = Rig::new(regions, 1024 * GIB);
        let sizes = (1..=128).map(|count| count * 4 * MIB).inspect(|_| assert!(rig.take(survivor).is_ok()));
        let most = most_held(&rig, sizes, 0);
        assert!(
            most <= 2 * (512 * MIB + 128 * survivor),
            "{} MiB with {survivor} B in {regions:?}",
            most / MIB
        );
    }
}

#[test]
fn a_steady_loop_stops_calling_the_source_even_if_it_leaks_a_little() {
    for regions in BOTH {
        let rig = Rig::new(regions, 1024 * GIB);
        let turn = || {
            let sizes = (1..200).map(|index| (index * index * 7919 % 97 + 1) * MIB + index);
            most_held(&rig, sizes, 5);
            assert!(rig.take(4096).is_ok());
            rig.source().calls
        };
        let calls: Vec<_> = (0..30).map(|_| turn()).collect();
        assert_eq!(calls[2], calls[29], "{calls:?} in {regions:?}");
    }
}

#[test]
fn growing_spares_what_was_reserved() {
    for regions in BOTH {
        let rig = Rig::new(regions, 1024 * GIB);
        rig.pool.reserve(64 * MIB).unwrap();
        let reserved = rig.source().held.clone();
        most_held(&rig, (1..=64).map(|count| count * 8 * MIB), 1);
        assert!(reserved.iter().all(|region| rig.source().held.contains(region)));
    }
}

#[test]
fn a_buffer_for_the_gpu_alone_does_not_wait_to_give_memory_back() {
    let stream = Stream::new(1);
    for (release_waits, most) in [(true, 600 * MIB), (false, 300 * MIB)] {
        let waiting = |config: &mut Config| config.source.release_waits = release_waits;
        let rig = Rig::with(Regions::Segments, 600 * MIB, waiting);
        [100, 200, 300].into_iter().for_each(|size| rig.free(rig.take_on(size * MIB, &stream).unwrap()));
        assert!(rig.source().bytes() <= most + 100 * MIB && rig.source().bytes() >= most);
        assert!(rig.take_on(400 * MIB, &stream).is_ok(), "it may where it would be refused");
    }
}

#[test]
fn addresses_follow_use() {
    let rig = Rig::new(Regions::Ranges, 1024 * GIB);
    let addresses = || rig.source().ranges.iter().sum::<usize>();
    assert_eq!(addresses(), 0);
    let mut blocks = vec![rig.take(MIB).unwrap()];
    assert_eq!(addresses(), 256 * MIB);
    for _ in 0..200 {
        blocks.push(rig.take(100 * MIB).unwrap());
        assert!(addresses() <= 256 * MIB + 6 * rig.pool.stats().reserved);
    }
    blocks.drain(1..).for_each(|block| rig.free(block));
    rig.pool.trim();
    assert_eq!(addresses(), 256 * MIB);
}

#[test]
fn a_vector_that_doubles_can_end_by_filling_the_limit() {
    for limit in [64 * MIB, 1500 * MIB, 10 * GIB] {
        let rig = Rig::with(Regions::Ranges, limit, |config| config.source = Source::host_ranges());
        // It is never touched, so only a move would cost RAM.
        let mut block = rig.take(limit / 32).unwrap();
        let address = block.address;
        for size in [limit / 8, limit / 4, limit / 2, limit] {
            rig.resize(&mut block, bytes(size)).unwrap();
            assert_eq!(block.address, address);
        }
    }
}

#[test]
fn a_vacancy_joins_the_free_pages_on_both_its_sides() {
    let rig = Rig::new(Regions::Ranges, 128 * MIB);
    rig.pool.reserve(128 * MIB).unwrap();
    let [_first, middle, _last] = [MIB + 4096, 125 * MIB, MIB + 4096].map(|size| rig.take(size).unwrap());
    let address = middle.address;
    rig.free(middle);
    assert_eq!(rig.pool.trim(), 64 * MIB);
    assert_eq!(rig.take(125 * MIB).unwrap().address, address);
}

#[test]
fn under_a_small_limit_any_block_at_the_edge_can_grow_to_fill_it() {
    let rig = Rig::with(Regions::Ranges, 2 * GIB, |config| config.source = Source::host_ranges());
    let [_small, first, mut block] = [1, 200 * MIB, 200 * MIB].map(|size| rig.take(size).unwrap());
    rig.free(first);
    rig.pool.trim();
    let address = block.address;
    rig.resize(&mut block, bytes(1990 * MIB)).unwrap();
    assert_eq!(block.address, address);
}

#[test]
fn a_hopeless_request_does_not_cost_a_steady_loop_its_memory() {
    for (regions, is_limited) in BOTH.into_iter().flat_map(|regions| [(regions, true), (regions, false)]) {
        let rig =
            if is_limited { Rig::new(regions, 896 * MIB) } else { Rig::on(regions, &Budget::private(GIB)) };
        let _kept = rig.take(300 * MIB).unwrap();
        let turn = || {
            let [first, last] = [200 * MIB; 2].map(|size| rig.take(size).unwrap());
            rig.free(first);
            assert!(rig.take(450 * MIB).is_err());
            rig.free(last);
            rig.source().calls
        };
        let calls = [(); 4].map(|()| turn());
        assert_eq!(calls[1], calls[3], "in {regions:?}");
    }
}

#[test]
fn idle_memory_goes_back_if_that_and_the_free_end_together_make_room() {
    let rig = Rig::new(Regions::Ranges, 40 * MIB);
    let [first, mut kept] = [6 * MIB, 32 * MIB].map(|size| rig.take(size).unwrap());
    rig.resize(&mut kept, bytes(2 * MIB)).unwrap();
    rig.free(first);
    assert!(rig.take(36 * MIB).is_ok());
}

#[test]
fn a_steady_loop_of_cached_sizes_stops_calling_the_source() {
    for (regions, overlap) in BOTH.into_iter().flat_map(|regions| [(regions, 3), (regions, 500)]) {
        let rig = Rig::new(regions, 1024 * GIB);
        let turn = || {
            most_held(
                &rig,
                (1..5000).map(|index| (256 + index * index * 7919 % 256) << (index % 12)),
                overlap,
            );
            rig.source().calls
        };
        let calls: Vec<_> = (0..20).map(|_| turn()).collect();
        assert_eq!(calls[2], calls[19], "{calls:?} in {regions:?}");
    }
}

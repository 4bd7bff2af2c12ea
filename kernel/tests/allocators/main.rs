//! The allocators, on the CPU. The host crate's tests run them on a GPU.
#![cfg_attr(unstable_allocator, feature(allocator_api))]

mod mock;
mod random_calls;

use std::alloc::{GlobalAlloc, Layout};

use cuda_allocator_kernel::{
    GlobalHeap, Local, Vector,
    collections::{Box, HashMap, Vec},
};
use mock::{FAILURES, IS_FULL, LARGEST_FREE, PROMISED, heap, live_blocks};
use random_calls::random_calls;

#[test]
fn every_layout_is_honoured_through_every_call() {
    for seed in 0..60 {
        assert_eq!(random_calls(&heap(), seed, 200, 11, 18), 0, "seed {seed}");
        assert_eq!(random_calls(&GlobalHeap, seed, 200, 11, 18), 0, "seed {seed}");
        for estimate in [0, 1, 100, 1024, 1025, 5000, 1 << 17, usize::MAX] {
            assert_eq!(
                random_calls(&Local::new(heap(), estimate), seed, 200, 11, 18),
                0,
                "{seed}, {estimate}"
            );
        }
        assert_eq!((live_blocks(), FAILURES.get(), PROMISED.get()), (0, 0, 0));
    }
}

#[test]
fn the_global_allocator_keeps_alignment_and_contents() {
    for alignment in (0..=18).map(|bits| 1 << bits) {
        let layout = |bytes| Layout::from_size_align(bytes, alignment).unwrap();
        // SAFETY: each call has the block's current layout, and reads bytes that were zeroed.
        unsafe {
            let mut block = GlobalHeap.alloc_zeroed(layout(3));
            for (old, new) in [(3, 1000), (1000, 70_001), (70_001, 5)] {
                block = GlobalHeap.realloc(block, layout(old), new);
                assert!(block.addr() % alignment == 0 && block.cast::<[u8; 3]>().read() == [0; 3]);
            }
            GlobalHeap.dealloc(block, layout(5));
        }
    }
    assert_eq!(live_blocks(), 0);
}

#[test]
fn a_local_serves_its_estimate_from_one_block_and_spills_the_rest() {
    let local = Local::new(heap(), 4096);
    for _ in 0..2 {
        let mut boxes: std::vec::Vec<_> = (0..64).map(|_| Box::new_in([7u8; 64], &local)).collect();
        assert_eq!(live_blocks(), 1);
        boxes.push(Box::new_in([7; 64], &local));
        assert_eq!(live_blocks(), 2);
    }
    let mut numbers = Vec::with_capacity_in(4, &local);
    let start = numbers.as_ptr();
    (0..1024u32).for_each(|number| numbers.push(number));
    assert_eq!((numbers.as_ptr(), live_blocks()), (start, 1));
    numbers.push(1024);
    assert!(live_blocks() == 2 && numbers.iter().copied().eq(0..=1024));
}

#[test]
fn a_region_that_holds_nothing_is_not_in_a_requests_way() {
    let local = Local::new(heap(), 64);
    let mut spilled = Vec::<u8, _>::with_capacity_in(100_000, &local);
    assert_eq!(live_blocks(), 1);
    drop(Box::new_in(0, &local));
    spilled.reserve(200_000);
    assert_eq!((live_blocks(), PROMISED.get()), (1, 64));

    drop(Box::new_in(0, &local));
    LARGEST_FREE.set(100);
    assert!(Box::try_new_in([0u8; 101], &local).is_err());
    assert_eq!((live_blocks(), PROMISED.get(), FAILURES.get()), (1, 0, 1));

    let too_large = Local::new(heap(), 4096);
    let number = Box::try_new_in(7, &too_large);
    assert_eq!((number.as_deref(), PROMISED.get(), FAILURES.get()), (Ok(&7), 0, 1));
}

#[test]
fn a_full_heap_gives_errors_and_loses_nothing() {
    let (early, mut numbers, mut map) =
        (Local::new(heap(), 64), Vec::new_in(heap()), HashMap::new_in(GlobalHeap));
    numbers.extend([1, 2, 3]);
    map.insert(1, 2);
    drop(Box::new_in(0, &early));
    IS_FULL.set(true);
    let (late, in_region) = (Local::new(heap(), 64), Box::try_new_in([5u8; 64], &early));
    assert!(in_region.is_ok() && FAILURES.get() == 0);
    assert!(numbers.try_reserve(100).is_err() && map.try_reserve(100).is_err());
    assert!(Box::try_new_in(1, &early).is_err() && Box::try_new_in(1, &late).is_err());
    assert!(Box::try_new_in((), &late).is_ok());
    assert_eq!((&numbers[..], map[&1], FAILURES.get()), (&[1, 2, 3][..], 2, 4));
}

#[test]
fn a_vector_is_left_as_the_host_reads_it_and_can_be_taken_back() {
    // SAFETY: it is 16 bytes with no padding.
    let words = |left: &Vector<u16>| unsafe { std::mem::transmute_copy::<_, [usize; 2]>(left) };
    let mut numbers = Vec::with_capacity_in(8, heap());
    numbers.extend([1, 2, 3]);
    let address = numbers.as_ptr() as usize;
    let (mut left, mut empty) = (Vector::from(numbers), Vector::from(Vec::new_in(heap())));
    assert_eq!((words(&left), words(&empty), live_blocks()), ([address, 8 << 32 | 3], [0, 0], 1));
    // SAFETY: both are this heap's.
    unsafe { assert!(left.take(heap())[..] == [1, 2, 3] && empty.take(heap()).is_empty()) };
    assert_eq!((words(&left), live_blocks()), ([0, 0], 0));
}

#[cfg(feature = "allocator-api2-04")]
#[test]
fn the_newer_trait_gives_blocks_too() {
    let layout = Layout::new::<u64>();
    let block = allocator_api2_04::alloc::Allocator::allocate(&heap(), layout).unwrap();
    assert_eq!((block.len(), live_blocks()), (8, 1));
}

#[cfg(std_allocator)]
#[test]
fn stds_own_vec_lives_in_a_local() {
    let local = Local::new(heap(), 64);
    let mut numbers = std::vec::Vec::new_in(&local);
    numbers.push(0u32);
    numbers.extend(1..100);
    assert_eq!((numbers.iter().sum::<u32>(), live_blocks()), (4950, 2));
}

#[cfg(std_allocator)]
#[test]
fn stds_own_vec_is_left_behind_and_taken_back() {
    let mut numbers = std::vec::Vec::new_in(heap());
    numbers.push(*std::boxed::Box::new_in(1u32, GlobalHeap));
    let mut left = Vector::from(numbers);
    // SAFETY: the block is this heap's.
    let mut numbers = unsafe { left.take_std(heap()) };
    numbers.extend(2..100);
    assert_eq!((numbers.iter().sum::<u32>(), live_blocks()), (4950, 1));
    drop(numbers);
    assert_eq!(live_blocks(), 0);
}

//! Long runs, for faults that are too rare for the other tests.

use std::time::Instant;

use crate::{
    benchmark::{
        Result,
        population::{Population, Sizes},
    },
    builds::Build,
    rig::{GIB, Rig, assert_like_new},
    stress::stress,
};

#[test]
#[ignore = "needs a GPU"]
fn ten_billion_operations_at_scale() -> Result<()> {
    let rig = Rig::new()?;
    let (heap, start) = (rig.audited_heap(2 * GIB)?, Instant::now());
    let tally = stress(&rig, [&heap, &heap], 11_000_000, 1000, 5)?;
    println!("{tally:?} in {:.1?}", start.elapsed());
    assert!(tally.operations >= 10_000_000_000 && tally.nulls == 0);
    assert_like_new(&heap);
    Ok(())
}

/// Long-lived blocks are replaced, and short-lived ones come and go in the slabs between them.
#[test]
#[ignore = "needs a GPU"]
fn an_aged_heap_through_wrappers_at_scale() -> Result<()> {
    const OPERATIONS: u64 = 5_000_000_000;
    const REPLACEMENTS: u64 = 100_000_000;
    let rig = Rig::with_build(Build::Wrapped)?;
    let (workloads, heap, sizes) = (rig.workloads()?, rig.audited_heap(8 * GIB)?, Sizes::octaves(16, 8));
    let population = Population::aged(&workloads, &heap, sizes, 70)?;
    let (start, mut operations) = (Instant::now(), 0);
    let mut octaves = (3..=8).cycle();
    while operations < OPERATIONS {
        population.age(sizes, REPLACEMENTS)?;
        let tally = stress(&rig, [&heap, &heap], 1_000_000, 100, octaves.next().unwrap())?;
        operations += 2 * REPLACEMENTS + tally.operations;
        let stats = heap.stats()?;
        assert_eq!((tally.nulls, stats.failures, stats.blocks), (0, 0, population.len.into()));
    }
    println!("{operations} operations in {:.1?}", start.elapsed());
    population.clear()?;
    assert_like_new(&heap);
    Ok(())
}

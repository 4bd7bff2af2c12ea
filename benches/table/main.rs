//! The table that kernels insert into: new, aged, small, large, growing and with wide keys. Needs a GPU with 20 GiB.

mod bench;
#[path = "../support/mod.rs"]
mod support;

use std::time::Instant;

use bench::{Bench, Spread};
use cuda_allocator::Device;
use support::{Result, timing::medians};

const REPEATS: usize = 7;
const MILLION: usize = 1_000_000;
/// How often an aged table's keys have all been replaced, a tenth at a time.
const GENERATIONS: usize = 20;

/// Times look-ups of the `pairs` keys that the table has, from number `first` on, and of as many that it lacks.
fn hits_and_misses<const N: usize>(bench: &mut Bench<N>, first: usize, pairs: usize) -> Result<[f32; 2]> {
    let mut look_up = |first, hits| -> Result<f32> {
        bench.generate(pairs, first, None)?;
        let time = bench.time("find")?;
        bench.require_sums(hits, pairs).map(|()| time)
    };
    Ok([look_up(first, pairs)?, look_up(first + pairs, 0)?])
}

/// Erases the `rows` keys from number `old` on, and then inserts as many from `new` on.
fn replace<const N: usize>(bench: &mut Bench<N>, rows: usize, old: usize, new: usize) -> Result<[f32; 2]> {
    bench.generate(rows, old, None)?;
    let erase = bench.time("erase")?;
    bench.generate(rows, new, None)?;
    Ok([bench.time("insert")?, erase])
}

fn pairs<const N: usize>(bench: &mut Bench<N>, pairs: usize, percent: usize, is_aged: bool) -> Result<()> {
    bench.reset(pairs * 100 / percent)?;
    bench.generate(pairs, 0, None)?;
    bench.time("insert")?;
    // In an aged table a round replaces a tenth of the keys, so that the table stays about as full.
    let (parts, mut first) = (if is_aged { 10 } else { 1 }, 0);
    let mut turn_over = |bench: &mut Bench<N>| -> Result<_> {
        let times = replace(bench, pairs / parts, first, first + pairs)?;
        first += pairs / parts;
        Ok((times.map(|time| time * parts as f32), first))
    };
    for _ in 0..if is_aged { GENERATIONS * parts } else { 0 } {
        turn_over(bench)?;
    }
    let [insert, erase, hits, misses] = medians(REPEATS, || {
        let ([insert, erase], first) = turn_over(bench)?;
        hits_and_misses(bench, first, pairs).map(|[hits, misses]| [insert, erase, hits, misses])
    })?;
    let aged = if is_aged { ", aged" } else { "" };
    let in_loops = match bench.spread {
        Spread::ThreadPerRow => "",
        Spread::Loops => ", loops",
        Spread::SyncedLoops => ", synced",
    };
    let name = format!("{pairs} pairs, {} B keys, {percent}% full{aged}{in_loops}", 8 * N);
    println!("{name:<48}{insert:>9.3}{hits:>9.3}{misses:>9.3}{erase:>9.3}");
    Ok(())
}

fn counting<const N: usize>(bench: &mut Bench<N>, rows: usize, keys: usize, slots: usize) -> Result<()> {
    bench.reset(slots)?;
    bench.generate(rows, 0, Some(keys))?;
    let [plain, in_blocks] = medians(REPEATS, || {
        bench.table.clear()?;
        let plain = bench.time("tally")?;
        bench.require_sums(rows, rows)?;
        bench.table.clear()?;
        let in_blocks = bench.time_resident("tally_in_blocks", 1024)?;
        bench.require_sums(rows, rows).map(|()| [plain, in_blocks])
    })?;
    let name = format!("{rows} rows, {keys} keys of {} B, {slots} slots", 8 * N);
    println!("{name:<57}{plain:>9.3}{in_blocks:>18.3}");
    Ok(())
}

/// Counts rows in a new table with room for 1,000 keys, and then again after `clear` and after `reserve`.
fn growing<const N: usize>(bench: &mut Bench<N>, rows: usize, keys: usize) -> Result<()> {
    bench.generate(rows, 0, Some(keys))?;
    let [new, grown, cleared, folded, mib] = medians(REPEATS, || {
        bench.reset(1000 * 8 / 7)?;
        let before = bench.reserved();
        let (new, grown) = (bench.time("tally")?, bench.time("tally")?);
        let mib = (bench.reserved() - before) as f32 / (1 << 20) as f32;
        bench.require_sums(rows, 2 * rows)?;
        bench.table.clear()?;
        let cleared = bench.time("tally")?;
        bench.table.reserve(0)?;
        let folded = bench.time("tally")?;
        bench.require_sums(rows, 2 * rows).map(|()| [new, grown, cleared, folded, mib])
    })?;
    let name = format!("{rows} rows, {keys} keys of {} B", 8 * N);
    println!("{name:<48}{new:>9.3}{grown:>9.3}{cleared:>9.3}{folded:>9.3}{mib:>9}");
    Ok(())
}

/// Inserts new keys in many launches, as a stream of data would.
fn batches(bench: &mut Bench<1>, rows: usize, launches: usize) -> Result<()> {
    let mut fill = |slots: usize| -> Result<Vec<f32>> {
        bench.reset(slots)?;
        let insert = |launch| bench.generate(rows, launch * rows, None).and_then(|()| bench.time("insert"));
        let times = (0..launches).map(insert).collect();
        bench.require_sums(rows, rows * launches).and(times)
    };
    let (sized, growing) = (fill(2 * rows * launches)?, fill(1000)?);
    let [sized, all] = [&sized, &growing].map(|times| times.iter().sum::<f32>());
    let slowest = growing.into_iter().fold(0.0, f32::max);
    println!(
        "{launches} launches of {rows} new keys: {sized:.1} when sized, {all:.1} growing, {slowest:.1} the slowest"
    );
    Ok(())
}

fn reserving(bench: &mut Bench<1>, pairs: usize) -> Result<()> {
    bench.generate(pairs, 0, None)?;
    let [count, double] = medians(REPEATS, || {
        bench.reset(pairs * 100 / 80)?;
        bench.time("insert")?;
        let start = Instant::now();
        bench.table.count()?;
        let counted = start.elapsed();
        bench.table.reserve(pairs)?;
        let times = [counted, start.elapsed() - counted].map(|time| time.as_secs_f32() * 1e3);
        bench.require_sums(pairs, pairs).map(|()| times)
    })?;
    println!("{pairs} pairs: `count` {count:.3}, and doubling by `reserve` {double:.3}");
    Ok(())
}

fn main() -> Result<()> {
    let device = Device::cuda(0)?;
    let mut narrow = Bench::<1>::new(&device, Spread::ThreadPerRow)?;
    let mut wide = Bench::<2>::new(&device, Spread::ThreadPerRow)?;
    let heading = format!("{}, times in ms", device.context().ok_or("no context")?.name()?);
    println!("{heading:<48}{:>9}{:>9}{:>9}{:>9}", "insert", "hits", "misses", "erase");
    for (count, percent) in [(10 * MILLION, 50), (10 * MILLION, 80), (100 * MILLION, 50), (1000, 50)] {
        pairs(&mut narrow, count, percent, false)?;
    }
    for percent in [50, 80, 87] {
        pairs(&mut narrow, 10 * MILLION, percent, true)?;
    }
    pairs(&mut wide, 10 * MILLION, 50, false)?;
    for spread in [Spread::Loops, Spread::SyncedLoops] {
        pairs(&mut Bench::<1>::new(&device, spread)?, 10 * MILLION, 50, false)?;
    }

    println!("\n{:<57}{:>9}{:>18}", "counting", "by row", "with subtotals");
    for (keys, slots) in [(1000, 2000), (1000, 20 * MILLION), (10 * MILLION, 20 * MILLION)] {
        counting(&mut narrow, 100 * MILLION, keys, slots)?;
        counting(&mut wide, 100 * MILLION, keys, slots)?;
    }
    counting(&mut narrow, 100 * MILLION, 10, 2000)?;
    counting(&mut narrow, MILLION, 1, 2000)?;
    reserving(&mut narrow, 10 * MILLION)?;

    let heading = "counting, from room for 1000 keys";
    println!("\n{heading:<48}{:>9}{:>9}{:>9}{:>9}{:>9}", "new", "again", "cleared", "folded", "MiB");
    for keys in [MILLION / 10, MILLION, 3 * MILLION, 10 * MILLION, 30 * MILLION] {
        growing(&mut narrow, 100 * MILLION, keys)?;
    }
    growing(&mut wide, 100 * MILLION, 10 * MILLION)?;
    [(10_000, 2000), (100_000, 200), (MILLION, 20)]
        .into_iter()
        .try_for_each(|(rows, launches)| batches(&mut narrow, rows, launches))
}

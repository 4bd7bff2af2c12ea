//! How much the pools hold for recorded programs, and how fast they serve them.

use std::time::Instant;

use cuda_allocator::{Device, DeviceArenaAlloc, ManagedAlloc, PinnedAlloc, Result};

use crate::trace::Trace;

const WARM_UPS: usize = 2;
const ROUNDS: usize = 9;

/// The peak of reserved bytes over the peak of live ones, in a first replay.
macro_rules! overhead {
    ($trace:ident, $alloc:ident) => {{
        let mut peak = 0;
        $trace
            .replay(&$alloc, || peak = peak.max($alloc.stats().reserved))
            .expect("there is room for the trace");
        peak as f64 / $trace.live_peak as f64
    }};
}

pub fn table(device: &Device, traces: &[Trace]) -> Result<()> {
    println!(
        "\nreserved over live; the least limit over live; a warm replay. Managed pools are on the host."
    );
    let headings = ["arena", "pinned", "managed", "least limit", "ns an event", "driver calls"];
    println!("  {:<24}{}", "", headings.map(|heading| format!("{heading:>14}")).concat());
    for trace in traces {
        let arena = DeviceArenaAlloc::new(device)?;
        let in_arena = overhead!(trace, arena);
        let (nanoseconds, calls) = warm(trace, &arena);
        drop(arena);
        let pinned = PinnedAlloc::builder(device).limit(8 * trace.live_peak).build()?;
        let in_pinned = overhead!(trace, pinned);
        drop(pinned);
        let managed = ManagedAlloc::builder(&Device::host()).limit(8 * trace.live_peak).build()?;
        let ratios = [in_arena, in_pinned, overhead!(trace, managed), least_limit(device, trace)?];
        let ratios = ratios.map(|ratio| format!("{ratio:>14.2}")).concat();
        println!("  {:<24}{ratios}{nanoseconds:>14.0}{calls:>14}", trace.name);
    }
    Ok(())
}

/// The median time of an event, and the driver allocations in all the rounds.
fn warm(trace: &Trace, arena: &DeviceArenaAlloc) -> (f64, usize) {
    let time = |_| {
        let start = Instant::now();
        trace.replay(arena, || {}).expect("there is room for the trace");
        start.elapsed().as_nanos() as f64 / trace.events() as f64
    };
    // The replay that measured the overhead was the first.
    (1..WARM_UPS).map(time).for_each(drop);
    let before = arena.stats().driver_allocations;
    let mut times: Vec<_> = (0..ROUNDS).map(time).collect();
    times.sort_by(f64::total_cmp);
    (times[ROUNDS / 2], arena.stats().driver_allocations - before)
}

/// The lowest limit, in hundredths of the live peak, under which an arena completes the trace.
fn least_limit(device: &Device, trace: &Trace) -> Result<f64> {
    for percent in 101..200 {
        let arena = DeviceArenaAlloc::builder(device).limit(trace.live_peak / 100 * percent).build()?;
        if trace.replay(&arena, || {}).is_ok() {
            return Ok(percent as f64 / 100.0);
        }
    }
    Ok(f64::INFINITY)
}

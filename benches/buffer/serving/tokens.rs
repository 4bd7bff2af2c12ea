//! Tokens a second from a loop that keeps a cache for each request. Only the caches differ between the rows.

use std::{array, sync::Arc, thread};

use cuda_allocator::{
    Device, DeviceArenaAlloc, DeviceVec, PinnedAlloc,
    cudarc::driver::{CudaFunction, CudaStream, DeviceRepr, PushKernelArg},
};

use super::{
    Result, blocks,
    caches::{BATCH, ByAddress, Caches, Contiguous, InPageTable, MAX_ROWS},
    kernel, untracked, with_a_keeping_pool,
};
use crate::support::timing::{median, timed};

const STEPS: usize = 1000;
const ROUNDS: usize = 5;

/// Each lane's first slot, position and latest token.
#[repr(C)]
struct Jobs([[u32; 3]; BATCH]);

// SAFETY: it is plain integers, laid out as the kernel's `Jobs`.
unsafe impl DeviceRepr for Jobs {}

struct Bench {
    step: CudaFunction,
    pinned: PinnedAlloc,
}

pub fn run(device: &Device, _: &Arc<CudaStream>) -> crate::Result<()> {
    with_a_keeping_pool(device, || {
        let bench = Bench { step: kernel(device, "step")?, pinned: PinnedAlloc::new(device)? };
        let (tracking, untracked) = (device.context().ok_or("no context")?, untracked(device)?);
        for threads in [1, 4] {
            println!(
                "\n{:<44}{:>14}{:>28}",
                format!("caches on {threads} threads"),
                "tokens a second",
                "creations in warm rounds"
            );
            let [tracking, untracked] = [tracking, &untracked]
                .map(|it| (0..threads).map(|_| it.new_stream()).collect::<Result<Vec<_>, _>>());
            let (tracking, untracked) = (tracking?, untracked?);
            let arena = &DeviceArenaAlloc::new(device)?;
            bench.row("with_max_len", Some(arena), &untracked, |it| Contiguous::new(arena, it))?;
            let arena = &DeviceArenaAlloc::new(device)?;
            bench.row("pages in a PageTable", Some(arena), &untracked, |it| InPageTable::new(arena, it))?;
            let arena = &DeviceArenaAlloc::new(device)?;
            bench.row("pages by device_ptr", Some(arena), &untracked, |it| {
                ByAddress::new(it, true, move |len| Ok(DeviceVec::<u32, _>::zeroed(arena, len, it)?))
            })?;
            for (name, streams, orders_pages) in [
                ("cudarc, pages by device_ptr", &tracking, true),
                ("cudarc, with no events and no order", &untracked, false),
            ] {
                bench.row(name, None, streams, |it| {
                    ByAddress::new(it, orders_pages, move |len| Ok(it.alloc_zeros::<u32>(len)?))
                })?;
            }
        }
        Ok(())
    })
}

impl Bench {
    /// Each stream has a thread. All rounds have the same requests, and the first two warm up.
    fn row<'a, C: Caches>(
        &self,
        name: &str,
        arena: Option<&DeviceArenaAlloc>,
        streams: &'a [Arc<CudaStream>],
        caches_on: impl Fn(&'a Arc<CudaStream>) -> Result<C> + Sync,
    ) -> Result<()> {
        let serve = &|(stream, seed)| self.serve(caches_on(stream)?, stream, seed);
        let round = || {
            let (seconds, ()) = timed(|| {
                thread::scope(|scope| {
                    let threads: Vec<_> =
                        streams.iter().zip(0..).map(|it| scope.spawn(move || serve(it))).collect();
                    threads.into_iter().try_for_each(|thread| thread.join().unwrap())
                })
            })?;
            Result::<_>::Ok((streams.len() * STEPS * BATCH) as f64 / seconds)
        };
        let creations = || arena.map(|arena| arena.stats().driver_allocations);
        round().and_then(|_| round())?;
        let before = creations();
        let rate = median((0..ROUNDS).map(|_| round()).collect::<Result<_>>()?);
        let created =
            creations().zip(before).map_or(String::new(), |(after, before)| (after - before).to_string());
        println!("{name:<44}{rate:>15.0}{created:>28}");
        Ok(())
    }

    /// A new request takes each finished one's lane. Every token is checked.
    fn serve<C: Caches>(&self, mut caches: C, stream: &Arc<CudaStream>, seed: u64) -> Result<()> {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut tokens = DeviceVec::<u32, _>::zeroed(&self.pinned, BATCH, stream)?;
        let mut jobs = Jobs(array::from_fn(|lane| [(lane * MAX_ROWS / C::ROWS_PER_SLOT) as u32, 0, 0]));
        let (mut lens, mut sums, rows_per_slot) = ([0; BATCH], [0u32; BATCH], C::ROWS_PER_SLOT as u32);
        let (mut finished, mut full) = (Vec::new(), Vec::new());
        for _ in 0..STEPS {
            finished.clear();
            full.clear();
            for (lane, [_, position, token]) in jobs.0.iter_mut().enumerate() {
                if *position == lens[lane] {
                    finished.push(lane);
                    (lens[lane], sums[lane], *position, *token) =
                        (random.u32(1..=MAX_ROWS as u32), 0, 0, random.u32(..));
                }
                if (*position as usize).is_multiple_of(C::GROWTH) {
                    full.push((lane, *position as usize));
                }
            }
            caches.update(&finished, &full)?;
            let output = &mut tokens;
            caches.launch(stream.launch_builder(&self.step), |mut builder| {
                // SAFETY: the arguments match the kernel's, and each cache has a row for its job's position.
                unsafe { builder.arg(&rows_per_slot).arg(&jobs).arg(output).launch(blocks(BATCH)) }?;
                Ok(())
            })?;
            for (([_, position, token], sum), &next) in jobs.0.iter_mut().zip(&mut sums).zip(tokens.wait()?) {
                *sum = sum.wrapping_add(*token);
                if next != (*sum ^ (*sum >> 15)).wrapping_mul(2_654_435_761).wrapping_add(1) {
                    return Err("a token differs from the CPU's".into());
                }
                (*position, *token) = (*position + 1, next);
            }
        }
        Ok(())
    }
}

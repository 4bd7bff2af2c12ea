//! A small inference server for a toy language model. Requests come and go on four threads, each with a graph for
//! every batch size. A request's cache is pages in a `PageTable`, and is evicted to pinned memory at the limit.
//!
//! Read `page_table.rs`, and compare it with the same engine in `cuda_slice.rs`. Both run under `scheduler.rs`, and are
//! timed, and checked against the CPU.
//!
//! Usage: `server [REQUESTS]`

mod cuda_slice;
mod model;
mod page_table;
mod scheduler;

use std::{
    sync::{Arc, Mutex, mpsc},
    thread,
    time::Instant,
};

use cuda_allocator::{Device, DeviceArenaAlloc, PinnedAlloc, cudarc::driver::CudaStream};

use cuda_slice::OnCudaSlice;
use model::{Kernels, PAGE_LEN, ROWS_PER_PAGE, VOCABULARY};
use page_table::OnPageTable;
use scheduler::{Engine, PAGES_PER_REQUEST, Request};

type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

const THREADS: usize = 4;
/// About two thirds of what full batches would take on average.
const MAX_PAGES: usize = 256;
const ROUNDS: usize = 5;

fn main() -> Result<()> {
    let count: usize = std::env::args().nth(1).map_or(Ok(512), |text| text.parse())?;
    let device = Device::cuda(0)?;
    let (kernels, context) = (Kernels::load(&device)?, device.context().ok_or("no context")?);
    let theirs = cuda_slice::Memory::new(context, MAX_PAGES)?;
    let ours = page_table::Memory {
        pages: DeviceArenaAlloc::builder(&device).limit(MAX_PAGES * PAGE_LEN * size_of::<u32>()).build()?,
        workspace: DeviceArenaAlloc::new(&device)?,
        pinned: PinnedAlloc::new(&device)?,
    };
    let streams = (0..THREADS).map(|_| context.new_stream()).collect::<Result<Vec<_>, _>>()?;

    let mut random = fastrand::Rng::with_seed(1);
    let max_len = PAGES_PER_REQUEST * ROWS_PER_PAGE;
    let request = |id| Request { id, prompt: random.u32(..VOCABULARY), len: random.usize(1..=max_len) };
    let requests: Vec<_> = (0..count).map(request).collect();
    let expected: Vec<_> = requests.iter().map(|it| model::decode_on_the_cpu(it.prompt, it.len)).collect();

    let (mut on_ours, mut on_theirs) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        on_ours.push(run(&streams, &requests, &expected, |it| OnPageTable::new(&ours, &kernels, it))?);
        on_theirs.push(run(&streams, &requests, &expected, |it| OnCudaSlice::new(&theirs, &kernels, it))?);
    }
    let tokens: usize = requests.iter().map(|request| request.len).sum();
    for (name, mut rounds) in [("PageTable", on_ours), ("CudaSlice", on_theirs)] {
        rounds.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (seconds, evictions) = rounds[ROUNDS / 2];
        println!("{name}: {:.0} tokens a second, with {evictions} evictions", tokens as f64 / seconds);
    }
    println!("All {tokens} tokens of {count} requests agree with the CPU.");
    Ok(())
}

/// Serves the requests with a thread for each stream. Gives the seconds that it took, and the number of evictions.
fn run<E: Engine>(
    streams: &[Arc<CudaStream>],
    requests: &[Request],
    expected: &[Vec<u32>],
    engine_on: impl Fn(&Arc<CudaStream>) -> Result<E> + Sync,
) -> Result<(f64, usize)> {
    let (queue, (sender, answers), start) = (Mutex::new(requests.to_vec()), mpsc::channel(), Instant::now());
    let serve = |stream| scheduler::serve(engine_on(stream)?, &queue, &sender);
    let evictions = thread::scope(|scope| {
        let threads: Vec<_> = streams.iter().map(|stream| scope.spawn(move || serve(stream))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum::<Result<_>>()
    })?;
    let seconds = start.elapsed().as_secs_f64();
    if answers.try_iter().filter(|(id, tokens)| *tokens == expected[*id]).count() != requests.len() {
        return Err("the tokens differ from the CPU's".into());
    }
    Ok((seconds, evictions))
}

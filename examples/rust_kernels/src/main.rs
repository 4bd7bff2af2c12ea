//! Parses a million JSON documents on the GPU with serde_json, unchanged, and checks each result against the CPU.
//!
//! This one package holds the host program, the kernel and the types that they share. Start it with
//! `cargo run --release` in its folder. It needs `rust-src`.

use std::{error::Error, process::ExitCode, thread, time::Instant};

use cuda_allocator::{
    Device, DeviceArenaAlloc, DeviceVec, KernelHeap, LaunchPlan, cudarc::driver::PushKernelArg,
};
use rust_kernels::{Span, json};

const PTX: &str = include_str!(concat!(env!("OUT_DIR"), "/kernels.ptx"));
const DOCUMENTS: u64 = 1_000_000;

fn documents() -> (Vec<u8>, Vec<Span>) {
    let (mut text, mut spans) = (Vec::new(), Vec::new());
    for document in (0..DOCUMENTS).map(json::document) {
        spans.push(Span { start: text.len(), len: document.len() });
        text.extend(document);
    }
    (text, spans)
}

fn on_the_gpu(device: &Device, text: &[u8], spans: &[Span]) -> cuda_allocator::Result<Vec<u64>> {
    let stream = device.default_stream()?;
    let arena = DeviceArenaAlloc::new(device)?;
    let heap = KernelHeap::growing(&arena)?;
    println!("loading the kernel, which the driver compiles the first time");
    let kernel = heap.link(PTX.into())?.load_function("parse")?;

    let count = spans.len();
    let text = DeviceVec::from_slice(arena.clone(), text, &stream)?;
    let spans = DeviceVec::from_slice(arena.clone(), spans, &stream)?;
    let mut checksums = DeviceVec::<u64>::zeroed(arena.clone(), count, &stream)?;
    let config = LaunchPlan::for_kernel(device, &kernel).build(count as u64)?.config();
    stream.synchronize()?;

    let start = Instant::now();
    let mut launch = stream.launch_builder(&kernel);
    // SAFETY: the arguments match the kernel's, and the spans lie within the text.
    unsafe { launch.arg(&text).arg(&spans).arg(&mut checksums).arg(&count).launch(config) }?;
    // Had the kernel panicked or run out of memory, this would say so.
    stream.synchronize()?;
    println!("the GPU parsed them in {:.1?}, without the copies", start.elapsed());
    Ok(checksums.into_host()?.to_vec())
}

fn on_the_cpu(text: &[u8], spans: &[Span]) -> Vec<u64> {
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let share = spans.len().div_ceil(threads);
    let mut checksums = vec![0; spans.len()];
    let start = Instant::now();
    thread::scope(|scope| {
        for (spans, checksums) in spans.chunks(share).zip(checksums.chunks_mut(share)) {
            scope.spawn(move || {
                for (span, checksum) in spans.iter().zip(checksums) {
                    *checksum = json::checksum(&text[span.start..][..span.len]);
                }
            });
        }
    });
    println!("{threads} CPU threads parsed them in {:.1?}", start.elapsed());
    checksums
}

fn run() -> Result<(), Box<dyn Error>> {
    let device = Device::cuda(0)?;
    let (text, spans) = documents();
    println!("{DOCUMENTS} documents take {} MB", text.len() / 1_000_000);
    let (gpu, cpu) = (on_the_gpu(&device, &text, &spans)?, on_the_cpu(&text, &spans));
    if let Some(index) = gpu.iter().zip(&cpu).position(|(gpu, cpu)| gpu != cpu) {
        return Err(format!("the checksums of document {index} differ").into());
    }
    println!("all {} checksums are the same", gpu.len());
    Ok(())
}

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

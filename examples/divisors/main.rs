//! Shows a `KernelHeap` that grows while its kernel runs, and how to get its memory back.
//!
//! A million threads each build a `Vector` of unknown length, and the CPU reads them all back. With `--nvcc`,
//! the kernel is compiled by nvcc instead of NVRTC, as a build script would do it.

use std::{env, error::Error, fs, process::Command, sync::Arc};

use cuda_allocator::{
    Device, DeviceArenaAlloc, DeviceVec, KernelHeap, KernelVector,
    cudarc::{
        driver::{CudaModule, LaunchConfig, PushKernelArg},
        nvrtc::Ptx,
    },
};

const SOURCE: &str = include_str!("divisors.cu");
const NUMBERS: u32 = 1_000_000;

/// What a build script would do, with `OUT_DIR` for the folder.
fn compile_with_nvcc(device: &Device) -> Result<Arc<CudaModule>, Box<dyn Error>> {
    let folder = tempfile::tempdir()?;
    cuda_allocator::write_headers(&folder)?;
    fs::write(folder.path().join("divisors.cu"), SOURCE)?;
    let (major, minor) = device.capabilities().compute_capability;
    let status = Command::new("nvcc")
        .args(["-std=c++17", &format!("-arch=sm_{major}{minor}"), "-I.", "-cubin", "divisors.cu"])
        .current_dir(&folder)
        .status();
    let cubin = fs::read(folder.path().join("divisors.cubin"));
    if !status.map_err(|error| format!("nvcc did not start: {error}"))?.success() {
        return Err("nvcc failed".into());
    }
    Ok(device.context().ok_or("no context")?.load_module(Ptx::from_binary(cubin?))?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let device = Device::cuda(0)?;
    let module = match env::args().nth(1).as_deref() {
        None => cuda_allocator::compile(&device, SOURCE)?,
        Some("--nvcc") => compile_with_nvcc(&device)?,
        Some(_) => return Err("usage: divisors [--nvcc]".into()),
    };
    let stream = device.default_stream()?;
    let kernel = module.load_function("list_divisors")?;
    let arena = DeviceArenaAlloc::new(&device)?;
    let mut heap = KernelHeap::growing(&arena)?;
    let mut lists = DeviceVec::<KernelVector<u32>>::zeroed(arena.clone(), NUMBERS as usize, &stream)?;
    let config =
        LaunchConfig { grid_dim: (NUMBERS.div_ceil(256), 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };

    // SAFETY: the arguments match the kernel's, and `lists` is on this stream.
    unsafe { stream.launch_builder(&kernel).arg(&heap).arg(&mut lists).arg(&NUMBERS).launch(config) }?;
    heap.check()?;
    println!("{}", heap.stats()?);

    let divisors = heap.read_vectors(&lists.into_host()?)?;
    let mut expected = vec![vec![]; NUMBERS as usize];
    for d in 1..=NUMBERS.isqrt() {
        (d * d..=NUMBERS).step_by(d as usize).for_each(|multiple| expected[multiple as usize - 1].push(d));
    }
    if !expected.iter().enumerate().all(|(index, list)| divisors.get(index) == Some(list)) {
        return Err("the lists differ from the CPU's".into());
    }
    println!("{} divisors in {NUMBERS} lists, all as on the CPU", divisors.values.len());

    heap.reset()?;
    println!("{} MiB went back to the arena", heap.trim()? >> 20);
    Ok(())
}

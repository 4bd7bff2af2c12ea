//! Makes 10,000 one-byte managed objects that a kernel then reads, beside a driver call for each.

use std::time::Instant;

use cuda_allocator::{
    Device, ManagedAlloc,
    collections::Box,
    cudarc::driver::{LaunchConfig, PushKernelArg, result, sys},
};

type Result<T> = std::result::Result<T, std::boxed::Box<dyn std::error::Error>>;

const OBJECTS: usize = 10_000;

fn value(index: usize) -> u8 {
    (index % 251) as u8
}

fn timed<T>(action: impl FnOnce() -> T) -> (T, f64) {
    let start = Instant::now();
    (action(), start.elapsed().as_secs_f64() * 1e3)
}

fn main() -> Result<()> {
    let device = Device::cuda(0)?;
    let stream = device.default_stream()?;
    let kernel = cuda_allocator::compile(&device, include_str!("read.cu"))?.load_function("read_each")?;
    let check_on_gpu = |addresses: &[u64]| -> Result<()> {
        let (addresses, mut seen) = (stream.clone_htod(addresses)?, stream.alloc_zeros::<u8>(OBJECTS)?);
        let count = OBJECTS as u32;
        let mut launch = stream.launch_builder(&kernel);
        // SAFETY: the objects stay alive and unchanged until the stream has been waited for below.
        unsafe {
            launch.arg(&addresses).arg(&mut seen).arg(&count).launch(LaunchConfig::for_num_elems(count))
        }?;
        stream.synchronize()?;
        assert!(
            stream.clone_dtoh(&seen)?.into_iter().eq((0..OBJECTS).map(value)),
            "the kernel read other bytes"
        );
        Ok(())
    };

    // The driver sets managed memory up on its first use, which is charged to neither side.
    drop(ManagedAlloc::new(&device)?.try_zeroed_vec::<u8>(1)?);

    let managed = ManagedAlloc::new(&device)?;
    let make = |index| Box::try_new_in(value(index), &managed);
    let (objects, make_ms) = timed(|| (0..OBJECTS).map(make).collect::<std::result::Result<Vec<_>, _>>());
    let objects = objects?;
    let addresses = objects.iter().map(|object| managed.device_address(&**object));
    check_on_gpu(&addresses.collect::<cuda_allocator::Result<Vec<_>>>()?)?;
    let stats = managed.stats();
    let ((), free_ms) = timed(|| drop(objects));
    println!("{OBJECTS} objects of one byte, all read by a kernel");
    println!("ManagedAlloc       make {make_ms:7.3} ms, free {free_ms:7.3} ms; {stats}");

    let make = |index| {
        // SAFETY: the new byte is written before it is read, and while no kernel runs.
        unsafe {
            let address = result::malloc_managed(1, sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL)?;
            (address as *mut u8).write(value(index));
            Ok(address)
        }
    };
    let (addresses, make_ms) = timed(|| (0..OBJECTS).map(make).collect::<cuda_allocator::Result<Vec<_>>>());
    let addresses = addresses?;
    check_on_gpu(&addresses)?;
    // SAFETY: each is live, and the kernel has finished.
    let (freed, free_ms) =
        timed(|| addresses.iter().try_for_each(|&address| unsafe { result::free_sync(address) }));
    println!("cuMemAllocManaged  make {make_ms:7.3} ms, free {free_ms:7.3} ms; {OBJECTS} driver allocations");
    Ok(freed?)
}

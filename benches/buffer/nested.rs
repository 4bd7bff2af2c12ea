//! Handing over structs that each own a small array, and prefetching a whole pool of small objects.

use std::sync::Arc;

use cuda_allocator::{
    CudaAlloc, Device, IntoDevice, LaunchPlan, Location, ManagedAlloc, Nested, PinnedAlloc, Prefetch,
    ZeroCopyAlloc,
    collections::{Box, Vec as PoolVec},
    compile,
    cudarc::driver::{CudaFunction, CudaStream, PushKernelArg},
    nestable,
};

use crate::support::{
    Result,
    timing::{timed_on, warm_medians},
};

const COUNTS: [usize; 2] = [200_000, 2_000_000];
const MANAGED_LIMIT: usize = 256 << 20;
const REPEATS: usize = 5;

struct Item<A: ZeroCopyAlloc> {
    sum: u32,
    values: PoolVec<u32, A>,
}

nestable!(Item<A: ZeroCopyAlloc> { sum, values });

struct Bench<'a> {
    device: &'a Device,
    stream: &'a Arc<CudaStream>,
    add_up: CudaFunction,
    touch_each: CudaFunction,
}

pub fn run(device: &Device, stream: &Arc<CudaStream>) -> Result<()> {
    let module = compile(device, include_str!("nested.cu"))?;
    let (add_up, touch_each) = (module.load_function("add_up")?, module.load_function("touch_each")?);
    let bench = Bench { device, stream, add_up, touch_each };
    let managed = |policy| ManagedAlloc::builder(device).limit(MANAGED_LIMIT).prefetch(policy).build();
    for count in COUNTS {
        let columns = ["into_device", "first kernel", "next kernel", "into_host", "CPU pass", "drop"];
        println!();
        print_row(&format!("ms for {count} structs"), columns);
        print_times("pinned", bench.nested(&PinnedAlloc::new(device)?, count)?);
        print_times("managed", bench.nested(&managed(Prefetch::BothWays)?, count)?);
        print_times("managed, Prefetch::Never", bench.nested(&managed(Prefetch::Never)?, count)?);

        let columns = ["prefetch", "first kernel", "next kernel", "back", "CPU pass"];
        println!();
        print_row(&format!("ms for {count} boxes"), columns);
        print_times("with prefetch", bench.boxes(&managed(Prefetch::Never)?, count, true)?);
        print_times("without", bench.boxes(&managed(Prefetch::Never)?, count, false)?);
    }
    Ok(())
}

fn print_row<const N: usize>(name: &str, cells: [impl std::fmt::Display; N]) {
    println!("{name:<26}{}", cells.map(|cell| format!("{cell:>14}")).concat());
}

fn print_times<const N: usize>(name: &str, seconds: [f64; N]) {
    print_row(name, seconds.map(|seconds| format!("{:.3}", seconds * 1e3)));
}

impl Bench<'_> {
    /// Each struct has 0 to 8 values. Every round builds them anew, so their pages start with the CPU.
    fn nested<A: ZeroCopyAlloc>(&self, alloc: &A, count: usize) -> Result<[f64; 6]> {
        let Self { stream, add_up, .. } = self;
        let config = LaunchPlan::for_kernel(self.device, add_up).build(count as u64)?.config();
        warm_medians(REPEATS, || {
            let mut items = Nested::new_in(alloc);
            items.try_reserve_exact(count)?;
            for index in 0..count {
                items.push(Item { sum: 0, values: CudaAlloc::try_zeroed_vec(&alloc, index % 9)? });
            }
            let (there, mut items) = timed_on(stream, || Ok(items.into_device(stream)?))?;
            // SAFETY: the kernel's struct matches.
            let mut launch = || Ok(unsafe { stream.launch_builder(add_up).arg(&mut items).launch(config) }?);
            let (first, next) = (timed_on(stream, &mut launch)?.0, timed_on(stream, &mut launch)?.0);
            let (back, items) = timed_on(stream, || Ok(items.into_host()?))?;

            let is_right =
                |it: &Item<_>| it.sum as usize == 2 * it.values.len() && it.values.iter().all(|&x| x == 2);
            let (pass, are_right) = timed_on(stream, || Ok(items.iter().all(is_right)))?;
            if !are_right {
                return Err("a struct came back wrong".into());
            }
            let items = items.into_device(stream)?;
            let (dropping, ()) = timed_on(stream, || {
                drop(items);
                Ok(())
            })?;
            Ok([there, first, next, back, pass, dropping])
        })
    }

    /// Boxes of 32 bytes, which the kernel reaches through a table in device memory.
    fn boxes(&self, managed: &ManagedAlloc, count: usize, prefetches: bool) -> Result<[f64; 5]> {
        let Self { stream, touch_each, .. } = self;
        let config = LaunchPlan::for_kernel(self.device, touch_each).build(count as u64)?.config();
        let mut boxes: Vec<_> =
            (0..count).map(|_| Box::try_new_in([0u64; 4], managed)).collect::<std::result::Result<_, _>>()?;
        let addresses = boxes.iter_mut().map(|object| managed.device_address(&raw mut **object));
        let addresses = stream.clone_htod(&addresses.collect::<cuda_allocator::Result<Vec<_>>>()?)?;
        let prefetch =
            |to| timed_on(stream, || Ok(prefetches.then(|| managed.prefetch(to, stream)).transpose()?));
        warm_medians(REPEATS, || {
            let there = prefetch(Location::Device)?.0;
            let launch = || {
                // SAFETY: the boxes are alive, and the CPU leaves them alone until the stream has been waited for.
                Ok(unsafe { stream.launch_builder(touch_each).arg(&addresses).arg(&count).launch(config) }?)
            };
            let (first, next) = (timed_on(stream, launch)?.0, timed_on(stream, launch)?.0);
            let back = prefetch(Location::Host)?.0;
            let (pass, are_right) =
                timed_on(stream, || Ok(boxes.iter_mut().all(|it| std::mem::take(&mut it[0]) == 2)))?;
            if are_right { Ok([there, first, next, back, pass]) } else { Err("a box came back wrong".into()) }
        })
    }
}

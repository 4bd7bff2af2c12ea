//! Shows how a kernel inserts into a `KernelTable`, and how the table grows when it is full.
//!
//! A hundred million sales are aggregated by a composite key. The number of groups is not known, so the table
//! starts too small, and grows on the GPU until every row has found room.

use std::{collections::HashMap, error::Error, time::Instant};

use bytemuck::{Pod, Zeroable};
use cuda_allocator::{
    Device, DeviceArenaAlloc, DeviceVec, KernelTable, LaunchPlan, OnDevice, compile,
    cudarc::driver::PushKernelArg,
};

const ROWS: u64 = 100_000_000;
const GUESSED_GROUPS: usize = 500_000;

#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
struct Group {
    store: u32,
    product: u32,
    day: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Sale {
    group: Group,
    cents: u32,
}

#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Totals {
    sales: u64,
    cents: u64,
}

/// A made-up sale. Products with low numbers sell far more often.
fn sale(random: &mut fastrand::Rng) -> Sale {
    let (cents, store, day, rarest) =
        (random.u32(..10_000), random.u32(..40), random.u32(..31), random.u32(..1000));
    Sale { group: Group { store, product: random.u32(..=rarest), day }, cents }
}

fn main() -> Result<(), Box<dyn Error>> {
    let device = Device::cuda(0)?;
    let (arena, stream) = (DeviceArenaAlloc::new(&device)?, device.default_stream()?);
    let kernel = compile(&device, include_str!("group.cu"))?.load_function("aggregate")?;
    let config = LaunchPlan::for_kernel(&device, &kernel).build(ROWS)?.config();

    let mut random = fastrand::Rng::with_seed(1);
    let rows: Vec<Sale> = (0..ROWS).map(|_| sale(&mut random)).collect();
    let sales = DeviceVec::from_slice(arena.clone(), &rows, &stream)?;
    let mut is_left = DeviceVec::from_slice(arena.clone(), &vec![1u8; rows.len()], &stream)?;

    let mut groups =
        OnDevice::<KernelTable<Group, Totals, _>>::with_capacity(arena.clone(), GUESSED_GROUPS, &stream)?;
    loop {
        let (start, failures_before) = (Instant::now(), groups.failures()?);
        let mut launch = stream.launch_builder(&kernel);
        // SAFETY: the arguments match the kernel's.
        unsafe { launch.arg(&mut groups).arg(&sales).arg(&mut is_left).arg(&ROWS).launch(config) }?;
        let left = groups.failures()? - failures_before;
        println!(
            "Room for {} groups: {left} rows are left after {:.1?}.",
            groups.capacity(),
            start.elapsed()
        );
        if left == 0 {
            break;
        }
        groups.reserve(groups.capacity())?;
    }
    let groups = groups.into_host()?;

    let (start, mut expected) = (Instant::now(), HashMap::<Group, Totals>::new());
    for sale in &rows {
        let totals = expected.entry(sale.group).or_default();
        *totals = Totals { sales: totals.sales + 1, cents: totals.cents + u64::from(sale.cents) };
    }
    println!("One core took {:.1?} with std's `HashMap`.", start.elapsed());
    if groups.len() != expected.len() || groups.iter().collect::<HashMap<_, _>>() != expected {
        return Err("the groups differ from the CPU's".into());
    }
    println!("All {} groups agree with the CPU.", groups.len());
    Ok(())
}

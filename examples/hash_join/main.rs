//! Shows how a kernel uses a `HashMap` that the CPU built: it finds keys and updates values in place.
//!
//! Ten million orders are joined with a map of products. For a table that kernels insert into, see
//! `group_by`.

use std::{error::Error, time::Instant};

use cuda_allocator::{
    Device, DeviceArenaAlloc, DeviceVec, IntoDevice, LaunchPlan,
    bytemuck::{self, AnyBitPattern},
    compile,
    cudarc::driver::PushKernelArg,
};

const PRODUCTS: u64 = 1_000_000;
const ORDERS: u64 = 10_000_000;

#[derive(Clone, Copy, Debug, PartialEq, AnyBitPattern)]
#[bytemuck(crate = "bytemuck")]
#[repr(C)]
struct Product {
    price: u32,
    sold: u32,
}

/// Spreads numbers over 64 bits, one to one.
fn scatter(number: u64) -> u64 {
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

fn main() -> Result<(), Box<dyn Error>> {
    let device = Device::cuda(0)?;
    let stream = device.default_stream()?;
    let arena = DeviceArenaAlloc::new(&device)?;
    let kernel = compile(&device, include_str!("join.cu"))?.load_function("join")?;

    let mut products = arena.hash_map();
    products.try_reserve(PRODUCTS as usize).map_err(|error| format!("{error}: {:?}", arena.last_error()))?;
    products.extend((0..PRODUCTS).map(|i| (scatter(i), Product { price: 1 + i as u32 % 500, sold: 0 })));

    // One order in five is for a product that does not exist.
    let mut orders = arena.try_zeroed_vec::<u64>(ORDERS as usize)?;
    for (order, i) in orders.iter_mut().zip(0..) {
        *order = scatter(scatter(i) % (PRODUCTS * 5 / 4));
    }

    let mut expected: std::collections::HashMap<_, _> =
        products.iter().map(|(&id, &product)| (id, product)).collect();
    let sell = |order| {
        let Some(product) = expected.get_mut(order) else { return 0 };
        product.sold += 1;
        product.price
    };
    let expected_prices: std::vec::Vec<u32> = orders.iter().map(sell).collect();

    let start = Instant::now();
    let mut products = products.into_device(&stream)?;
    let orders = orders.into_device(&stream)?;
    let mut prices = DeviceVec::<u32>::zeroed(arena.clone(), orders.len(), &stream)?;
    let config = LaunchPlan::for_kernel(&device, &kernel).build(ORDERS)?.config();
    // SAFETY: the arguments match the kernel's, and it writes only prices and the map's values.
    unsafe {
        stream
            .launch_builder(&kernel)
            .arg(&mut products)
            .arg(&orders)
            .arg(&mut prices)
            .arg(&ORDERS)
            .launch(config)
    }?;
    let (products, prices) = (products.into_host()?, prices.into_host()?);
    let elapsed = start.elapsed();

    if prices[..] != expected_prices[..]
        || expected.iter().any(|(id, product)| products.get(id) != Some(product))
    {
        return Err("the GPU's join differs from the CPU's".into());
    }
    let matched = prices.iter().filter(|&&price| price > 0).count();
    println!("{matched} of {ORDERS} orders matched one of {PRODUCTS} products, as on the CPU");
    println!("{elapsed:.1?}, transfers included");
    Ok(())
}

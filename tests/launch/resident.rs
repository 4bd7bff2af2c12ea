//! Plans for a real kernel, and the grid-stride loop.

use cuda_allocator::{
    Device, Error, LaunchPlan,
    cudarc::driver::{
        PushKernelArg, sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR,
    },
};

use crate::support::gpu::{Rig, assert_all, on_device};

#[test]
#[ignore = "needs a GPU"]
fn every_plan_visits_each_item_once() {
    let rig = Rig::new();
    let (stream, add) = (&rig.streams[0], rig.kernels.get("add"));
    for items in [0, 1, 90, 257, 3_000_017] {
        let resident = LaunchPlan::for_kernel(rig.device, add);
        let plans = [
            LaunchPlan::least_waste(items, 32, 100..=u32::MAX),
            resident.build(items),
            resident.threads_per_block(33).shared_memory(40_000).heap_budget(1 << 20, 1000).build(items),
        ];
        let mut xs = on_device(&rig.arena, items as usize + 1, 0, stream);
        for plan in plans {
            // SAFETY: `xs` has more than `items` elements, and this is its home.
            unsafe {
                stream.launch_builder(add).arg(&mut xs).arg(&items).arg(&1u32).launch(plan.unwrap().config())
            }
            .unwrap();
        }
        let mut xs = xs.into_host().unwrap();
        *xs.last_mut().unwrap() += 3;
        assert_all(&xs, 3);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_resident_grid_fills_the_gpu_and_respects_its_caps() {
    let rig = Rig::new();
    let add = rig.kernels.get("add");
    let plan = || LaunchPlan::for_kernel(rig.device, add);
    let threads = rig.context().attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR).unwrap() as u32;
    let full = plan().build(1 << 40).unwrap().blocks();
    assert_eq!(full, threads / 256 * rig.device.capabilities().multiprocessors);
    assert!(plan().shared_memory(48 << 10).build(1 << 40).unwrap().blocks() < full);
    assert_eq!(plan().heap_budget(1 << 20, 1024).build(1 << 40).unwrap().blocks(), 4);
    assert_eq!(plan().build(257).unwrap().blocks(), 2);

    for bad in [
        plan().threads_per_block(0),
        plan().threads_per_block(1025),
        plan().shared_memory(u32::MAX),
        plan().heap_budget(255, 1),
    ] {
        assert!(matches!(bad.build(1), Err(Error::PlanOutOfRange { .. })));
    }
    assert!(matches!(plan().build(u64::MAX), Err(Error::PlanOutOfRange { .. })));
    assert!(matches!(LaunchPlan::for_kernel(&Device::host(), add).build(1), Err(Error::NeedsGpu { .. })));
}

//! What a launch plan asks the driver. The mock's GPU has one multiprocessor, which holds eight blocks.

use std::sync::atomic::Ordering::SeqCst;

use cuda_allocator::{
    LaunchPlan,
    cudarc::driver::{DriverError, result::ctx, sys::CUresult},
};

use crate::support::mock::{kernel, with_mock};

#[test]
fn a_plan_counts_the_contexts_multiprocessors_or_else_the_gpus() {
    with_mock(|mock| {
        for (of_context, blocks) in [(16, 16 * 8), (0, 8)] {
            mock.work().multiprocessors.store(of_context, SeqCst);
            let device = mock.device(None);
            let plan = LaunchPlan::for_kernel(&device, &kernel(&device)).build(1 << 40).unwrap();
            assert_eq!((plan.blocks(), device.capabilities().multiprocessors), (blocks, 1));
        }
    });
}

#[test]
fn a_plan_leaves_the_threads_context_and_cudarcs_waiting_error_alone() {
    with_mock(|mock| {
        let device = mock.device(None);
        let (kernel, context) = (kernel(&device), device.context().unwrap());
        let waiting = Err(DriverError(CUresult::CUDA_ERROR_INVALID_VALUE));
        context.record_err(waiting);
        // SAFETY: a null context only unbinds the thread's.
        unsafe { ctx::set_current(std::ptr::null_mut()) }.unwrap();
        assert!(LaunchPlan::for_kernel(&device, &kernel).build(1).is_ok());
        assert_eq!((context.check_err(), ctx::get_current()), (waiting, Ok(None)));
    });
}

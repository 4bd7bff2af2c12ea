//! The heap that grows while kernels run.

mod blocked_host;
mod limits;
mod trim;
mod workloads;

use std::{
    ops::Deref,
    sync::{Arc, OnceLock},
};

use cuda_allocator::{
    DeviceArenaAlloc, KernelHeap, Result, compile,
    cudarc::driver::{CudaFunction, CudaModule, CudaStream, PushKernelArg},
};

use crate::rig::{Rig, grid};

/// What a new heap holds.
const FIRST_BYTES: usize = 6 << 20;

/// A rig with the kernels of `kernels.cu`.
struct Growing {
    rig: Rig,
    module: Arc<CudaModule>,
    linger: CudaFunction,
    leak: CudaFunction,
}

impl Growing {
    fn new() -> Result<Self> {
        static MODULE: OnceLock<Arc<CudaModule>> = OnceLock::new();
        let rig = Rig::new()?;
        let module = MODULE.get_or_init(|| compile(&rig.device, include_str!("kernels.cu")).unwrap()).clone();
        Ok(Self { linger: module.load_function("linger")?, leak: module.load_function("leak")?, module, rig })
    }

    fn limited(&self, limit: usize) -> Result<DeviceArenaAlloc> {
        DeviceArenaAlloc::builder(&self.device).limit(limit).build()
    }

    fn linger(&self, milliseconds: u64) -> Result<()> {
        let nanoseconds = milliseconds * 1_000_000;
        // SAFETY: the argument matches the kernel's.
        unsafe { self.stream.launch_builder(&self.linger).arg(&nanoseconds).launch(grid(1)) }?;
        Ok(())
    }

    /// Queues a kernel in which each thread leaks a block.
    fn leak(&self, heap: &KernelHeap, threads: usize, bytes: usize) -> Result<()> {
        launch(&self.stream, &self.leak, heap, threads, bytes)
    }
}

impl Deref for Growing {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}

fn launch(
    stream: &CudaStream,
    kernel: &CudaFunction,
    heap: &KernelHeap,
    threads: usize,
    bytes: usize,
) -> Result<()> {
    // SAFETY: the arguments match those of `leak` and `double_up`.
    unsafe { stream.launch_builder(kernel).arg(heap).arg(&threads).arg(&bytes).launch(grid(threads)) }?;
    Ok(())
}

#[track_caller]
fn assert_served(heap: &KernelHeap, blocks: usize) {
    assert_eq!((heap.check(), heap.stats().unwrap().blocks), (Ok(()), blocks as u64));
}

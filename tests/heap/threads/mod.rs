//! What `link` gives each thread of a Rust kernel: chunks, and a stack.

mod chunks;
mod stacks;

use std::sync::{Arc, LazyLock};

use bytemuck::Pod;
use cuda_allocator::{
    KernelHeap, LaunchPlan, Result,
    cudarc::driver::{CudaModule, CudaStream, PushKernelArg},
};

use crate::{
    rig::{Buffer, Rig, grid},
    support::kernel_crates,
};

static PLAIN: LazyLock<String> = LazyLock::new(|| kernel_crates::ptx("threads"));
static RECURSIVE: LazyLock<String> = LazyLock::new(|| kernel_crates::ptx("threads-recursive"));

#[derive(Clone, Copy, Debug)]
enum Grid {
    Resident,
    ThreadForEachItem,
    Threads(usize),
}

const GRIDS: [Grid; 3] = [Grid::Resident, Grid::ThreadForEachItem, Grid::Threads(3000)];

struct Kernels<'a> {
    rig: &'a Rig,
    module: Arc<CudaModule>,
}

impl<'a> Kernels<'a> {
    fn link(rig: &'a Rig, heap: &KernelHeap, ptx: &str) -> Result<Self> {
        Ok(Self { rig, module: heap.link(ptx.into())? })
    }

    fn launch<T: Pod>(
        &self,
        name: &str,
        on: Grid,
        stream: &Arc<CudaStream>,
        len: usize,
        number: u32,
    ) -> Result<Buffer<T>> {
        let kernel = self.module.load_function(name)?;
        let config = match on {
            Grid::Resident => LaunchPlan::for_kernel(&self.rig.device, &kernel).build(len as u64)?.config(),
            Grid::ThreadForEachItem => grid(len),
            Grid::Threads(threads) => grid(threads),
        };
        let mut array = Buffer::zeroed(self.rig.arena.clone(), len, stream)?;
        // SAFETY: the arguments match those of every kernel in the crate, and each test names the element's type.
        unsafe { stream.launch_builder(&kernel).arg(&mut array).arg(&len).arg(&number).launch(config) }?;
        Ok(array)
    }

    fn run(&self, name: &str, on: Grid, len: usize, number: u32) -> Result<Vec<u64>> {
        Ok(self.launch(name, on, &self.rig.stream, len, number)?.into_host()?.to_vec())
    }
}

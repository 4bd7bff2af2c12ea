//! The ways in which a kernel can call the heap, each with the same workloads.

use std::{fmt, sync::Arc};

use cuda_allocator::{
    CompileOptions, KernelHeap, compile_with,
    cudarc::{driver::CudaModule, nvrtc::Ptx},
};

use crate::{
    bench::Bench,
    launch::{Kernels, OURS, Result, WRAPPERS, with_workloads},
};

/// A way to call the heap, with the workloads compiled for it.
pub enum Style {
    Direct(Arc<CudaModule>),
    Wrapped(Arc<CudaModule>),
    /// Unchanged C++, whose kernels ignore the heap in their first argument.
    Linked(Ptx),
}

impl Style {
    pub fn all(bench: &Bench) -> Result<[Self; 3]> {
        let options = with_workloads(CompileOptions::new());
        Ok([
            Self::Direct(bench.ours.kernels.module.clone()),
            Self::Wrapped(compile_with(&bench.device, &format!("{WRAPPERS}{OURS}"), &options)?),
            Self::Linked(unchanged_cpp(include_str!("cuda_malloc.cu"))?),
        ])
    }

    pub fn kernels(&self, bench: &Bench, heap: &KernelHeap) -> Result<Kernels> {
        let module = match self {
            Self::Direct(module) | Self::Wrapped(module) => module.clone(),
            Self::Linked(ptx) => heap.link(ptx.clone())?,
        };
        Kernels::new(&bench.stream, module)
    }
}

impl fmt::Display for Style {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Direct(_) => "direct",
            Self::Wrapped(_) => "behind `__noinline__` wrappers",
            Self::Linked(_) => "by `link`",
        })
    }
}

/// The PTX of a source that calls CUDA's own `malloc`.
pub fn unchanged_cpp(source: &str) -> Result<Ptx> {
    let options = with_workloads(CompileOptions::new()).flag("-arch=compute_75");
    Ok(Ptx::from_binary(options.image(source, (7, 5))?))
}

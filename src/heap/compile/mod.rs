//! Compiles kernels at run time, with the header includable.

mod headers;
mod toolkit;

use std::sync::Arc;

use cudarc::{driver::CudaModule, nvrtc::Ptx};
use headers::HEADERS;
pub use headers::write_headers;
#[cfg(test)]
pub(crate) use headers::{assert_of_cpp_host, load_as_plain_cpp};

use super::Kernels;
use crate::{
    error::{Error, Result},
    sys::{device::Device, driver, driver::nvrtc},
};

/// The header needs independent thread scheduling and scoped atomics.
const OLDEST_ARCHITECTURE: u32 = 70;

/// The most registers with which a block can have 1,024 threads.
pub(super) const REGISTERS_FOR_ANY_BLOCK: usize = 64;

/// Choices for [`compile_with`].
///
/// ```no_run
/// use cuda_allocator::{CompileOptions, Device, compile_with};
///
/// let source = r#"
/// #include "element.cuh"
/// extern "C" __global__ void scale(Element* xs) { xs[threadIdx.x] *= FACTOR; }"#;
/// let options = CompileOptions::new().flag("-DFACTOR=4").header("element.cuh", "using Element = float;");
/// let module = compile_with(&Device::cuda(0)?, source, &options)?;
/// # Ok::<(), cuda_allocator::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CompileOptions {
    flags: Vec<String>,
    headers: Vec<(String, String)>,
    is_checked: bool,
}

impl CompileOptions {
    /// The choices that [`compile`] makes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Builds the *checked heap*, as the [debug mode](crate::Builder::debug) does. With nvcc, define
    /// `CUDA_ALLOCATOR_CHECKED`.
    ///
    /// It counts and ignores double frees and foreign pointers. Each block gets a guard, and a freed one is poisoned, so
    /// that the heap's `check` and `stats` give [`Error::BlockOverrun`] or [`Error::WriteAfterFree`]. A kernel with no
    /// limit of its own is kept to 64 registers, so that any block still launches.
    pub fn checked(self) -> Self {
        Self { is_checked: true, ..self }
    }

    /// What the debug mode adds, for a module of `source`.
    fn debugging(&self, source: &str) -> Self {
        let mut texts = self.headers.iter().map(|(_, text)| text.as_str()).chain([source]);
        // A header in a folder of the program's may include the heap.
        let may_have_heap =
            texts.any(|text| text.contains("cuda_allocator")) || self.has_flag(&["-I", "--include-path"]);
        let options = Self { is_checked: self.is_checked || may_have_heap, ..self.clone() };
        let has_lines = self.has_flag(&["-G", "--device-debug", "-lineinfo", "--generate-line-info"]);
        if has_lines { options } else { options.flag("-lineinfo") }
    }

    fn has_flag(&self, names: &[&str]) -> bool {
        self.flags.iter().any(|flag| names.iter().any(|name| flag.starts_with(name)))
    }

    /// Passes one option to NVRTC, such as `-DN=4` or `--use_fast_math`. One that gives neither a cubin
    /// nor PTX, such as `-dlto`, makes compiling fail.
    pub fn flag(mut self, flag: impl Into<String>) -> Self {
        self.flags.push(flag.into());
        self
    }

    /// Lets the source include `text` as `name`.
    pub fn header(mut self, name: impl Into<String>, text: impl Into<String>) -> Self {
        self.headers.push((name.into(), text.into()));
        self
    }

    /// Compiles for a compute capability, with no GPU or driver: to check a kernel in CI, or to build
    /// it ahead. Gives a cubin, or PTX for a GPU that is newer than the installed NVRTC. cudarc's
    /// `Ptx::from_binary` takes either.
    ///
    /// ```no_run
    /// let source = r#"extern "C" __global__ void nothing() {}"#;
    /// let cubin = cuda_allocator::CompileOptions::new().image(source, (9, 0))?;
    /// # Ok::<(), cuda_allocator::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::NoCompiler`], [`Error::Compile`] with the compiler's log, or [`Error::Unsupported`]
    /// for a capability below 7.0 or below the installed NVRTC's oldest.
    pub fn image(&self, source: &str, compute_capability: (u32, u32)) -> Result<Vec<u8>> {
        let is_capped = self.is_checked && !self.has_flag(&["-maxrregcount", "--maxrregcount"]);
        let capped = is_capped.then(|| self.clone().flag(format!("-maxrregcount={REGISTERS_FOR_ANY_BLOCK}")));
        // One instruction, such as a wide `wgmma`, can need more registers than the cap.
        let image = capped.and_then(|options| options.compile(source, compute_capability).ok());
        image.map_or_else(|| self.compile(source, compute_capability), Ok)
    }

    fn compile(&self, source: &str, compute_capability: (u32, u32)) -> Result<Vec<u8>> {
        let mut flags = vec!["--std=c++17".to_owned()];
        if !self.has_flag(&["-arch", "--gpu-architecture"]) {
            flags.push(architecture_flag(compute_capability, &nvrtc::architectures()?)?);
        }
        if self.flags.iter().any(|flag| flag.trim_start_matches('-').starts_with("std")) {
            flags.remove(0);
        }
        flags.extend(self.is_checked.then(|| "-DCUDA_ALLOCATOR_CHECKED".into()));
        flags.extend_from_slice(&self.flags);
        let own = self.headers.iter().map(|(name, text)| (name.as_str(), text.as_str()));
        let headers: Vec<_> = HEADERS.iter().copied().chain(own).collect();
        let mut image = nvrtc::compile(source, &headers, &flags);
        // The toolkit's folders are added only when needed. One can be the system's, whose headers
        // NVRTC cannot compile and `__has_include` should not see.
        if matches!(&image, Err(Error::Compile { log }) if toolkit::lacks_a_header(log)) {
            let folders = toolkit::include_folders(nvrtc::file().as_deref());
            if !folders.is_empty() {
                flags.extend(folders.iter().map(|folder| format!("--include-path={}", folder.display())));
                image = nvrtc::compile(source, &headers, &flags);
            }
        }
        image.map_err(|error| match error {
            Error::Compile { log } if toolkit::lacks_a_header(&log) => {
                Error::Compile { log: format!("{log}\n{}", toolkit::ADVICE) }
            }
            error => error,
        })
    }
}

/// Machine code where NVRTC knows the GPU, since a driver refuses PTX from a newer NVRTC.
fn architecture_flag((major, minor): (u32, u32), known: &[u32]) -> Result<String> {
    let wanted = major.saturating_mul(10).saturating_add(minor);
    match known.iter().filter(|&&known| (OLDEST_ARCHITECTURE..=wanted).contains(&known)).max() {
        Some(&best) if best == wanted => Ok(format!("-arch=sm_{best}")),
        Some(best) => Ok(format!("-arch=compute_{best}")),
        None => Err(Error::Unsupported {
            operation: "compiling a kernel",
            feature: "compute capability 7.0 or later (7.5 with NVRTC 13)",
        }),
    }
}

/// Compiles CUDA C++ for `device` and loads it. The source may `#include <cuda_allocator.cuh>`. In
/// [debug mode](crate::Builder::debug) it gets line tables and the [checked heap](CompileOptions::checked).
///
/// It may also include the toolkit's headers, such as `<cuda_bf16.h>` and `<cuda/atomic>`, where a toolkit
/// or its wheels are installed. They are looked for beside NVRTC, in `CUDA_HOME`, `CUDA_PATH` or
/// `CUDA_ROOT`, in the active Python or conda environment, beside `nvcc`, and in the usual places.
///
/// ```no_run
/// use cuda_allocator::{Device, compile};
///
/// let source = r#"
/// #include <cuda_allocator.cuh>
/// extern "C" __global__ void churn(cuda_allocator::Heap heap) { heap.free(heap.malloc(64)); }"#;
/// let kernel = compile(&Device::cuda(0)?, source)?.load_function("churn")?;
/// # Ok::<(), cuda_allocator::Error>(())
/// ```
///
/// # Errors
/// [`Error::NeedsGpu`] on the host, [`Error::NoCompiler`] without NVRTC, [`Error::Compile`] with the
/// compiler's log, [`Error::Unsupported`] for a GPU that is too old, or the driver's refusal to load it.
pub fn compile(device: &Device, source: &str) -> Result<Arc<CudaModule>> {
    compile_with(device, source, &CompileOptions::new())
}

/// [`compile`] with options.
///
/// # Errors
/// As for [`compile`].
pub fn compile_with(device: &Device, source: &str, options: &CompileOptions) -> Result<Arc<CudaModule>> {
    let context = device.gpu("compiling a kernel")?;
    driver::refuse_inherited()?;
    let debugging = device.checks_heaps().then(|| options.debugging(source));
    let image =
        debugging.as_ref().unwrap_or(options).image(source, device.capabilities().compute_capability)?;
    // Loading can wait for running kernels. This call does so anyway, which spares `KernelHeap::new` the
    // wait. That call reports a failure.
    let _ = Kernels::load(context);
    let _entered = context.enter()?;
    let module = context.cudarc().load_module(Ptx::from_binary(image));
    module.map_err(|error| driver::describe("cuModuleLoadData", error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn picks_machine_code_for_a_known_gpu_and_ptx_for_a_newer_one() {
        let known = [52, 75, 80, 90];
        assert_eq!(architecture_flag((9, 0), &known).unwrap(), "-arch=sm_90");
        assert_eq!(architecture_flag((12, 0), &known).unwrap(), "-arch=compute_90");
        for too_old in [(5, 2), (7, 0), (0, 0)] {
            assert!(matches!(architecture_flag(too_old, &known), Err(Error::Unsupported { .. })));
        }
    }
}

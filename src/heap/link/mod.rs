//! Gives a heap to PTX that was not compiled with the header.

mod lockstep;
mod merge;
mod rewrite;
mod syntax;
#[cfg(test)]
mod tests;
mod text;
mod tokens;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};

use bytemuck::{Pod, Zeroable};
use cudarc::{driver::CudaModule, nvrtc::Ptx};
use merge::{Calls, calls_the_heap, merge, runs_in_lockstep};
use tokens::defined_by;

use super::layout::Region;
use crate::{
    error::{Error, Result},
    sys::{
        device::Device,
        driver,
        driver::{Context, jit, linear, report::Mailbox},
        lock,
    },
};

/// The driver sizes a kernel's stack without the functions that may recurse or are called through pointers, as
/// Rust's panics, formatting and sorts are. Those get only what the kernel leaves of the context's limit, which
/// is nothing if it has a large array. With this much, most kernels stay under the default limit of 1 KiB.
const UNCOUNTED_STACK_BYTES: usize = 768;

/// In the driver's log.
const OUT_OF_CONSTANT_MEMORY: &str = "too much global constant data";

const LINK_VARIABLE: &str = "__cuda_allocator_link";
/// A `u32` that is not zero once the module has reported a null, after which it reports no more.
const NULL_NOTED_VARIABLE: &str = "__cuda_allocator_null_noted";

/// [`LINK_VARIABLE`], as in `calls.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Link {
    heap: Region,
    report: u64,
}

static_assertions::const_assert_eq!(size_of::<Link>(), 32);

#[derive(Debug)]
struct Linked {
    module: Weak<CudaModule>,
    /// The addresses of its two variables.
    link: u64,
    null_noted: u64,
}

impl Linked {
    fn write(&self, context: &Context, link: Link) -> Result<()> {
        self.upload(context, bytemuck::bytes_of(&link), self.link)
    }

    fn note_the_next_null(&self, context: &Context) -> Result<()> {
        self.upload(context, bytemuck::bytes_of(&0u32), self.null_noted)
    }

    /// Sets one of its variables, and waits for the default stream. A module that has gone needs nothing.
    fn upload(&self, context: &Context, value: &[u8], variable: u64) -> Result<()> {
        // If this becomes the module's last owner, cudarc's drop makes the context current.
        let _entered = context.enter()?;
        let Some(_loaded) = self.module.upgrade() else { return Ok(()) };
        // SAFETY: the module is loaded, and `load` has checked the variable's size.
        unsafe { linear::upload(context, value, variable) }
    }
}

/// The modules that are linked to one heap. It does not keep them loaded.
#[derive(Debug, Default)]
pub(super) struct Links {
    modules: Mutex<Vec<Linked>>,
    /// Made for the first module.
    mailbox: OnceLock<Mailbox>,
}

impl Links {
    pub(super) fn load(&self, device: &Device, heap: Region, ptx: &Ptx) -> Result<Arc<CudaModule>> {
        let context = device.gpu("linking a kernel")?;
        driver::refuse_inherited()?;
        let capability = device.capabilities().compute_capability;
        let calls = Calls::best_for(capability, driver::version()?);
        let text = text::text_of(ptx)?;
        if runs_in_lockstep(&text)
            && let Some(reason) = lockstep::reliance(&text)
        {
            // Without the heap's calls, the module can keep its target.
            return if calls_the_heap(&text) {
                Err(lockstep_refusal(&reason))
            } else {
                jit::load(context, &text)
            };
        }
        let module = match jit::load(context, &merge(&text, calls)) {
            Err(Error::Link { log }) if log.contains(OUT_OF_CONSTANT_MEMORY) => {
                jit::load(context, &merge(&text, calls.without_constant_memory()))
            }
            loaded => loaded,
        }?;
        if defined_by(&text, ".func").next().is_some() {
            jit::reserve_stack(context, &module, defined_by(&text, ".entry"), UNCOUNTED_STACK_BYTES)?;
        }
        let link = jit::variable(context, &module, LINK_VARIABLE, size_of::<Link>())?;
        let null_noted = jit::variable(context, &module, NULL_NOTED_VARIABLE, size_of::<u32>())?;

        let mut modules = self.modules()?;
        if self.mailbox.get().is_none() {
            let mailbox = Mailbox::new(context)?;
            self.mailbox.get_or_init(|| mailbox);
        }
        let linked = Linked { module: Arc::downgrade(&module), link, null_noted };
        linked.write(context, self.link_to(heap))?;
        modules.retain(|linked| linked.module.strong_count() > 0);
        modules.push(linked);
        Ok(module)
    }

    /// Tells every module that the heap has grown. No kernel of theirs may be running.
    pub(super) fn follow(&self, context: &Context, heap: Region) -> Result<()> {
        self.modules()?.iter().try_for_each(|linked| linked.write(context, self.link_to(heap)))
    }

    /// Whether any of the modules is still loaded.
    pub(super) fn has_a_module(&self) -> bool {
        self.modules().is_ok_and(|modules| modules.iter().any(|linked| linked.module.strong_count() > 0))
    }

    /// Keeps a null so far from being blamed for a later fault. No kernel of theirs may be running.
    pub(super) fn forget_null(&self, context: &Context) -> Result<()> {
        if !self.mailbox.get().is_some_and(Mailbox::take_null) {
            return Ok(());
        }
        self.modules()?.iter().try_for_each(|linked| linked.note_the_next_null(context))
    }

    fn link_to(&self, heap: Region) -> Link {
        Link { heap, report: self.mailbox.get().map_or(0, Mailbox::device_address) }
    }

    /// Fails in the child of a `fork`, where the lock may be held for ever.
    fn modules(&self) -> Result<MutexGuard<'_, Vec<Linked>>> {
        driver::refuse_inherited()?;
        Ok(lock(&self.modules))
    }
}

fn lockstep_refusal(reason: &str) -> Error {
    let log = format!(
        "it is for a GPU before compute 7.0, and may rely on a warp's lanes running in step, which they do not \
         in a linked module: {reason}. Compile it with `-arch=compute_70` or later (clang: \
         `--cuda-gpu-arch=sm_70`, rustc: `-Ctarget-cpu=sm_70`), with `__syncwarp()` wherever lanes exchange data"
    );
    Error::Link { log }
}

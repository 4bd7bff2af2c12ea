//! Memory of a GPU, apart from any address.

use crate::{
    driver::{Context, vmm},
    error::Result,
};

/// One allocation. The driver maps, exports and frees it only as a whole.
#[derive(Debug)]
pub(super) struct Physical {
    context: Context,
    handle: vmm::Handle,
    len: usize,
}

impl Physical {
    /// `len` is a multiple of [`vmm::granularity`].
    pub(super) fn new(context: &Context, len: usize) -> Result<Self> {
        Ok(Self { handle: vmm::create(context, len)?, context: context.clone(), len })
    }

    pub(super) fn handle(&self) -> vmm::Handle {
        self.handle
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: the handle is ours. If the call fails the context is lost, and the memory with it.
        let _ = unsafe { vmm::release(&self.context, self.handle) };
    }
}

//! Unified memory.

use super::{Backing, Region, Source, allocate_aligned};
use crate::{
    driver::{
        Context,
        memory::{self, Advice},
    },
    error::Result,
};

/// Segments of managed memory. Advice acts on whole pages and outlives a block, so each segment
/// gets it once, when it is made.
pub(crate) struct Managed {
    pub(crate) context: Context,
    pub(crate) advice: Vec<Advice>,
}

// SAFETY: each region is the aligned part of a new managed allocation. The builder chooses this
// source only where the CPU may touch such memory at any time.
unsafe impl Source for Managed {
    fn backing(&self) -> Backing {
        Backing::Managed
    }

    unsafe fn acquire(&self, _offset: usize, len: usize) -> Result<Region> {
        let context = &self.context;
        // SAFETY: it is called only with an allocation that was never handed out.
        let free = |handle| unsafe { memory::free(context, handle) };
        let (handle, address) = allocate_aligned(len, |len| memory::allocate_managed(context, len), free)?;
        match self.advice.iter().try_for_each(|&advice| memory::advise(context, address, len, advice)) {
            Ok(()) => Ok(Region { handle, ..Region::at(address as usize, len) }),
            Err(error) => free(handle).and(Err(error)),
        }
    }

    unsafe fn release(&self, region: &Region) -> Result<()> {
        // SAFETY: `acquire` allocated it, and the caller is done with it.
        unsafe { memory::free(&self.context, region.handle) }
    }
}

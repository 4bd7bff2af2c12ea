//! No memory at all, for a pool that must exist although its device does not.

use super::{Backing, Region, Source};
use crate::error::{Error, Result};

/// Answers every request with its error.
pub(crate) struct Refusing(pub(crate) Error);

// SAFETY: it gives no region.
unsafe impl Source for Refusing {
    fn backing(&self) -> Backing {
        Backing::Host
    }

    unsafe fn acquire(&self, _offset: usize, _len: usize) -> Result<Region> {
        Err(self.0.clone())
    }

    unsafe fn release(&self, _region: &Region) -> Result<()> {
        Ok(())
    }
}

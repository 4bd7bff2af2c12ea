//! Ordinary, lazily committed memory.

use super::{Backing, Region, Source};
use crate::{error::Result, os};

/// A mapping of its own for each region.
pub(crate) struct HostSegments;

// SAFETY: each region is a new, aligned and committed mapping.
unsafe impl Source for HostSegments {
    fn backing(&self) -> Backing {
        Backing::Host
    }

    unsafe fn acquire(&self, _offset: usize, len: usize) -> Result<Region> {
        let host = os::reserve(len)?;
        // SAFETY: the range was just reserved, and nobody else knows of it.
        unsafe { os::commit(host, len).inspect_err(|_| os::unreserve(host, len)) }?;
        Ok(Region::at(host, len))
    }

    unsafe fn release(&self, region: &Region) -> Result<()> {
        // SAFETY: `acquire` reserved just this range, and the caller is done with it.
        unsafe { os::unreserve(region.host, region.len) };
        Ok(())
    }
}

/// One reserved range, committed region by region.
pub(crate) struct HostRange {
    base: usize,
    len: usize,
}

impl HostRange {
    pub(crate) fn reserve(len: usize) -> Result<Self> {
        Ok(Self { base: os::reserve(len)?, len })
    }
}

// SAFETY: the range is aligned and ours, and callers ask for disjoint parts of it.
unsafe impl Source for HostRange {
    fn backing(&self) -> Backing {
        Backing::Host
    }

    fn span(&self) -> Option<usize> {
        Some(self.len)
    }

    unsafe fn acquire(&self, offset: usize, len: usize) -> Result<Region> {
        // SAFETY: the caller keeps within the span.
        unsafe { os::commit(self.base + offset, len) }?;
        Ok(Region::at(self.base + offset, len))
    }

    unsafe fn release(&self, region: &Region) -> Result<()> {
        // SAFETY: the region is part of our range, and the caller is done with it.
        unsafe { os::decommit(region.host, region.len) };
        Ok(())
    }
}

impl Drop for HostRange {
    fn drop(&mut self) {
        // SAFETY: this is the range that `reserve` got, and a pool outlives its blocks.
        unsafe { os::unreserve(self.base, self.len) };
    }
}

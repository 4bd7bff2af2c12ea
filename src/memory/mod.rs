//! Where address ranges come from.

mod arena;
mod host;
mod managed;
mod mappings;
mod physical;
mod pinned;
mod refusing;

pub(crate) use arena::arena;
pub(crate) use host::{HostRange, HostSegments};
pub(crate) use managed::Managed;
pub(crate) use mappings::Mappings;
pub(crate) use pinned::pinned;
pub(crate) use refusing::Refusing;

use crate::{error::Result, os::GRANULE};

/// The memory behind an allocator's blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// Ordinary memory, which every allocator uses on [`Device::host`](crate::Device::host).
    Host,
    /// Page-locked RAM, which every GPU reaches over the bus.
    Pinned,
    /// Unified memory, which migrates to whoever touches it.
    Managed,
    /// Plain device memory, paired with a window of ordinary memory for the CPU.
    Device,
}

/// What one call to a [`Source`] gave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Region {
    /// Where the CPU sees it. Its provenance is exposed.
    pub(crate) host: usize,
    /// Where the GPU sees it.
    pub(crate) device: u64,
    pub(crate) len: usize,
    /// The address that the driver knows it by, which lies lower if it had to be aligned.
    pub(crate) handle: u64,
}

impl Region {
    /// Memory with one address for everyone.
    fn at(host: usize, len: usize) -> Self {
        Self { host, device: host as u64, len, handle: host as u64 }
    }
}

/// Supplies a pool with memory.
///
/// # Safety
/// A region is `len` bytes at a multiple of [`GRANULE`] that the CPU may read and write, and that
/// nothing else uses, until it has been released.
pub(crate) unsafe trait Source: Send + Sync {
    fn backing(&self) -> Backing;

    /// `Some` if regions lie at their offsets in one address range of this many bytes, so that a
    /// block may span neighbours. Otherwise they are separate segments, and offsets mean nothing.
    fn span(&self) -> Option<usize> {
        None
    }

    /// A failure changes nothing.
    ///
    /// # Safety
    /// `offset` and `len` are whole granules, within the span and clear of every unreleased region.
    unsafe fn acquire(&self, offset: usize, len: usize) -> Result<Region>;

    /// A failure leaves the region usable.
    ///
    /// # Safety
    /// The region came from this source, and neither the CPU nor a GPU will use it again.
    unsafe fn release(&self, region: &Region) -> Result<()>;

    /// Whether the CPU's view is ordinary memory, whose free pages [`discard`](crate::os::discard) may give back.
    fn is_pageable(&self) -> bool {
        matches!(self.backing(), Backing::Host | Backing::Device)
    }
}

/// Gets `len` bytes at a multiple of [`GRANULE`] from a driver call that promises less, although it
/// aligns allocations of such sizes in practice. Returns the call's address and the aligned one.
fn allocate_aligned(
    len: usize,
    allocate: impl Fn(usize) -> Result<u64>,
    free: impl FnOnce(u64) -> Result<()>,
) -> Result<(u64, u64)> {
    let mut handle = allocate(len)?;
    if !handle.is_multiple_of(GRANULE as u64) {
        free(handle)?;
        handle = allocate(len + GRANULE)?;
    }
    Ok((handle, handle.next_multiple_of(GRANULE as u64)))
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[test]
    fn a_misaligned_allocation_is_exchanged_for_a_larger_one() {
        const MB2: u64 = GRANULE as u64;
        let calls = RefCell::new(Vec::new());
        let from = |address: u64| {
            let allocate = |len| {
                calls.borrow_mut().push(("allocate", len as u64));
                Ok(address)
            };
            let free = |handle| {
                calls.borrow_mut().push(("free", handle));
                Ok(())
            };
            (allocate_aligned(GRANULE, allocate, free).unwrap(), calls.take())
        };
        assert_eq!(from(3 * MB2), ((3 * MB2, 3 * MB2), vec![("allocate", MB2)]));
        assert_eq!(from(512), ((512, MB2), vec![("allocate", MB2), ("free", 512), ("allocate", 2 * MB2)]));
    }
}

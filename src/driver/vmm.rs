//! A reserved range of device addresses, with memory mapped into it on demand.

use std::mem;

use cudarc::driver::sys;

use super::{Context, call};
use crate::error::Result;

/// Device memory of the context's GPU. The bindings disagree on the field that holds the ordinal,
/// though not on the layout, which `transmute` checks for size.
fn location(context: &Context) -> sys::CUmemLocation {
    let kind = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32;
    // SAFETY: in every version the struct is a C enum, valid here, and then an `int`.
    unsafe { mem::transmute([kind, context.cudarc().cu_device()]) }
}

fn properties(context: &Context) -> sys::CUmemAllocationProp {
    // SAFETY: zero is a member of each of the struct's enums, and valid for its other fields.
    let mut properties: sys::CUmemAllocationProp = unsafe { mem::zeroed() };
    properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = location(context);
    properties
}

/// What every offset and length of an [`AddressRange`] must be a multiple of.
pub(crate) fn granularity(context: &Context) -> Result<usize> {
    let _entered = context.enter()?;
    let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    let mut bytes = 0;
    // SAFETY: both pointers are to live values.
    unsafe { call!(cuMemGetAllocationGranularity(&mut bytes, &properties(context), minimum)) }?;
    Ok(bytes)
}

/// Its owner unmaps what it mapped before dropping it, or that memory leaks.
#[derive(Debug)]
pub(crate) struct AddressRange {
    context: Context,
    base: u64,
    len: usize,
}

impl AddressRange {
    pub(crate) fn reserve(context: &Context, len: usize, alignment: usize) -> Result<Self> {
        let _entered = context.enter()?;
        let mut base = 0;
        // SAFETY: the out-pointer is to a local.
        unsafe { call!(cuMemAddressReserve(&mut base, len, alignment, 0, 0)) }?;
        Ok(Self { context: context.clone(), base, len })
    }

    pub(crate) fn base(&self) -> u64 {
        self.base
    }

    /// Backs `offset..offset + len` with new memory, as one mapping. A failure changes nothing.
    ///
    /// # Safety
    /// The part is within the range and has no mapping.
    pub(crate) unsafe fn map(&self, offset: usize, len: usize) -> Result<()> {
        let _entered = self.context.enter()?;
        let address = self.base + offset as u64;
        let access = sys::CUmemAccessDesc {
            location: location(&self.context),
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let mut memory = 0;
        // SAFETY: the addresses are ours and unused. A mapping keeps its memory alive, so the handle
        // can go at once.
        unsafe {
            call!(cuMemCreate(&mut memory, len, &properties(&self.context), 0))?;
            let mapped = call!(cuMemMap(address, len, 0, memory, 0));
            sys::cuMemRelease(memory);
            mapped?;
            call!(cuMemSetAccess(address, len, &access, 1)).inspect_err(|_| {
                sys::cuMemUnmap(address, len);
            })
        }
    }

    /// Gives the memory of whole mappings back.
    ///
    /// # Safety
    /// The part is within the range, and no queued work uses it: unmapping does not wait.
    pub(crate) unsafe fn unmap(&self, offset: usize, len: usize) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the caller's promise.
        unsafe { call!(cuMemUnmap(self.base + offset as u64, len)) }
    }
}

impl Drop for AddressRange {
    fn drop(&mut self) {
        let _entered = self.context.enter();
        // SAFETY: this is the range that `reserve` got.
        unsafe { sys::cuMemAddressFree(self.base, self.len) };
    }
}

//! Device memory, paired with a window of ordinary memory that the CPU can touch.

use std::sync::{Mutex, PoisonError};

use super::{Backing, HostRange, HostSegments, Mappings, Region, Source, allocate_aligned};
use crate::{
    device::Capabilities,
    driver::{Context, memory, vmm},
    error::Result,
    os::GRANULE,
};

/// The best source of device memory that the device has. `span` is how many addresses to reserve.
pub(crate) fn arena(context: &Context, capabilities: Capabilities, span: usize) -> Box<dyn Source> {
    match capabilities.virtual_memory.then(|| Mapped::reserve(context, span)).flatten() {
        Some(mapped) => Box::new(mapped),
        None => Box::new(DeviceSegments(context.clone())),
    }
}

/// One range of device addresses and one window, both mapped on demand.
struct Mapped {
    device: Mutex<Mappings>,
    window: HostRange,
}

impl Mapped {
    fn reserve(context: &Context, span: usize) -> Option<Self> {
        vmm::granularity(context).ok().filter(|&granularity| GRANULE.is_multiple_of(granularity))?;
        let device = Mutex::new(Mappings::reserve(context, span, GRANULE).ok()?);
        Some(Self { device, window: HostRange::reserve(span).ok()? })
    }
}

// SAFETY: the CPU's side of a region is that of `HostRange`.
unsafe impl Source for Mapped {
    fn backing(&self) -> Backing {
        Backing::Device
    }

    fn span(&self) -> Option<usize> {
        self.window.span()
    }

    unsafe fn acquire(&self, offset: usize, len: usize) -> Result<Region> {
        let mut mappings = self.device.lock().unwrap_or_else(PoisonError::into_inner);
        let device = mappings.base() + offset as u64;
        // SAFETY: both ranges have the span's length, and the caller names an unused part.
        unsafe {
            let window = self.window.acquire(offset, len)?;
            match mappings.map(offset..offset + len) {
                Ok(()) => Ok(Region { device, handle: device, ..window }),
                Err(error) => self.window.release(&window).and(Err(error)),
            }
        }
    }

    unsafe fn release(&self, region: &Region) -> Result<()> {
        let mut mappings = self.device.lock().unwrap_or_else(PoisonError::into_inner);
        let offset = (region.device - mappings.base()) as usize;
        // SAFETY: the region is one whole mapping, and the caller vouches that no work uses it.
        unsafe {
            mappings.unmap(offset)?;
            self.window.release(region)
        }
    }
}

/// The portable fallback: `cuMemAlloc`, and a window for each segment.
struct DeviceSegments(Context);

// SAFETY: the CPU's side of a region is that of `HostSegments`.
unsafe impl Source for DeviceSegments {
    fn backing(&self) -> Backing {
        Backing::Device
    }

    unsafe fn acquire(&self, offset: usize, len: usize) -> Result<Region> {
        // SAFETY: it is called only with an allocation that was never handed out.
        let free = |handle| unsafe { memory::free(&self.0, handle) };
        let (handle, device) = allocate_aligned(len, |len| memory::allocate_device(&self.0, len), free)?;
        // SAFETY: the caller's promise.
        match unsafe { HostSegments.acquire(offset, len) } {
            Ok(window) => Ok(Region { device, handle, ..window }),
            Err(error) => free(handle).and(Err(error)),
        }
    }

    unsafe fn release(&self, region: &Region) -> Result<()> {
        // SAFETY: `acquire` made both sides, and the caller is done with them.
        unsafe {
            memory::free(&self.0, region.handle)?;
            HostSegments.release(region)
        }
    }
}

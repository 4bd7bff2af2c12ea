//! Page-locked RAM.

use std::{ptr, sync::Arc, thread};

use super::{Backing, Region, Source, Supplier, Terrain, allocate_aligned, window::WindowSegments};
use crate::{
    device::Capabilities,
    driver::{Context, memory},
    error::{Error, Result},
    os::GRANULE,
};

impl Source {
    /// The best source of pinned memory that the device has.
    pub(crate) fn pinned(context: &Context, capabilities: Capabilities) -> Self {
        let context = context.clone();
        let terrain = Terrain::Segments(match capabilities.host_register {
            true => Arc::new(Registered(context)),
            false => Arc::new(DriverPinned(context)),
        });
        Self {
            backing: Backing::Pinned,
            is_pageable: false,
            is_lazy: false,
            release_waits: true,
            terrain,
            peers: None,
        }
    }
}

/// Huge pages, registered where they lie. They pin faster than the driver's, and read faster too.
struct Registered(Context);

// SAFETY: the regions are those of `WindowSegments`.
unsafe impl Supplier for Registered {
    unsafe fn acquire(&self, offset: usize, len: usize) -> Result<Region> {
        let refused = |cause| Error::PinRefused { bytes: len, cause: Box::new(cause) };
        // SAFETY: the mapping is new and ours. It goes only once the driver has let go of it.
        unsafe {
            let region = WindowSegments.acquire(offset, len).map_err(refused)?;
            #[cfg(target_os = "linux")]
            crate::os::keep_from_children(region.host, len);
            fault_in(&region);
            if let Err(error) = memory::register(&self.0, region.host, len) {
                WindowSegments.release(&region)?;
                return Err(error);
            }
            match memory::pinned_device_address(&self.0, region.host) {
                Ok(device) => Ok(Region { device, ..region }),
                Err(error) => self.release(&region).and(Err(error)),
            }
        }
    }

    unsafe fn release(&self, region: &Region) -> Result<()> {
        // SAFETY: `acquire` mapped and registered it, and the caller is done with it.
        unsafe {
            memory::unregister(&self.0, region.host)?;
            WindowSegments.release(region)
        }
    }
}

/// Touches every page, on several threads if there are many. Most of the time of pinning goes to
/// the system zeroing pages, which the driver would have it do on one thread.
///
/// # Safety
/// The region is writable and holds nothing.
unsafe fn fault_in(region: &Region) {
    const MIN_SHARE: usize = 16 << 20;
    const MAX_THREADS: usize = 8;
    const SMALLEST_PAGE: usize = 4096;
    if region.len < 2 * MIN_SHARE {
        return;
    }
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let share = (region.len / threads).max(MIN_SHARE).next_multiple_of(GRANULE);
    let touch = |start: usize| {
        for offset in (start..region.len.min(start + share)).step_by(SMALLEST_PAGE) {
            // SAFETY: the byte is in the region, and in no other thread's share.
            unsafe { ptr::with_exposed_provenance_mut::<u8>(region.host + offset).write_volatile(0) };
        }
    };
    thread::scope(|scope| {
        for start in (share..region.len).step_by(share) {
            // The driver faults in the share of a thread that cannot start.
            let _ = thread::Builder::new().spawn_scoped(scope, move || touch(start));
        }
        touch(0);
    });
}

/// The portable fallback: `cuMemHostAlloc`.
struct DriverPinned(Context);

// SAFETY: each region is the aligned part of a new pinned allocation.
unsafe impl Supplier for DriverPinned {
    unsafe fn acquire(&self, _offset: usize, len: usize) -> Result<Region> {
        let allocate = |len| memory::allocate_pinned(&self.0, len).map(|address| address as u64);
        // SAFETY: it is called only with an allocation that was never handed out.
        let free = |allocation| unsafe { memory::free_pinned(&self.0, allocation as usize) };
        let (allocation, host) = allocate_aligned(len, allocate, free)?;
        match memory::pinned_device_address(&self.0, host as usize) {
            Ok(device) => Ok(Region { host: host as usize, device, len, allocation }),
            Err(error) => free(allocation).and(Err(error)),
        }
    }

    unsafe fn release(&self, region: &Region) -> Result<()> {
        // SAFETY: `acquire` allocated it, and the caller is done with it.
        unsafe { memory::free_pinned(&self.0, region.allocation as usize) }
    }
}

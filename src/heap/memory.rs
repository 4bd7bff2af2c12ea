//! The device memory under a kernel heap.

use std::{mem, ops::Range, sync::Arc};

use super::{
    layout::{PAGE_BYTES, metadata_bytes, pages_in},
    link::Links,
};
use crate::{
    allocators::SharedPool,
    device::Device,
    driver::{self, Context, memory, vmm},
    error::{Error, Result},
    memory::{Mappings, reserve_to_fit},
    os::GRANULE,
    pool::Charge,
};

pub(super) const SMALLEST_HEAP: usize = 1 << 20;
/// A page's state word has 23 bits for a length in pages.
const LARGEST_HEAP: usize = 512 << 30;

#[derive(Debug)]
enum Storage {
    /// A range with room on both sides of the base.
    Mapped { mappings: Mappings, granule: usize },
    /// One allocation, where the device has no virtual memory management.
    Fixed { address: u64 },
}

impl Storage {
    /// Takes it away from the modules that are linked to it, and then gives it back.
    ///
    /// # Safety
    /// It is of `context`, and no kernel uses it or will.
    unsafe fn release(self, context: &Context, links: Links) -> Result<()> {
        if let Err(error) = links.sever(context) {
            // A module may still know the memory and the place for its reports, so both must stay.
            mem::forget((self, links));
            return Err(error);
        }
        match self {
            // SAFETY: the caller's promise.
            Self::Mapped { mut mappings, .. } => unsafe { mappings.unmap_all() },
            // SAFETY: it is our allocation, and the rest is the caller's promise.
            Self::Fixed { address } => unsafe { memory::free(context, address) },
        }
    }
}

/// Memory for `pages` pages from `base` up, and for their metadata below it.
#[derive(Debug)]
pub(super) struct HeapMemory {
    context: Context,
    pool: Arc<SharedPool>,
    /// `None` once it has been given up.
    storage: Option<Storage>,
    charges: Vec<Charge>,
    links: Links,
    base: u64,
    largest: usize,
}

impl HeapMemory {
    /// Memory for `pages_in(bytes)` pages.
    pub(super) fn new(pool: &Arc<SharedPool>, bytes: usize) -> Result<Self> {
        let context = pool.device().gpu("a kernel heap")?.clone();
        let mut largest = context.memory()?.1.min(LARGEST_HEAP);
        if !(SMALLEST_HEAP..=largest).contains(&bytes) {
            return Err(Error::HeapSize { requested: bytes, min: SMALLEST_HEAP, max: largest });
        }
        let pages = pages_in(bytes);
        let (storage, charges, start) = if pool.device().capabilities().virtual_memory {
            let granule = vmm::granularity(&context)?.next_multiple_of(PAGE_BYTES);
            let below = |room: usize| metadata_bytes(room / PAGE_BYTES).next_multiple_of(granule);
            let reserve = |room: usize| {
                Mappings::reserve(&context, below(room) + room.next_multiple_of(granule), granule)
            };
            // A heap never moves, so it gets the addresses for all that it could grow to, if they can be spared.
            let [needed, wanted] = [bytes, largest.min(pool.limit())].map(|it| it.next_multiple_of(GRANULE));
            let (mappings, room) = reserve_to_fit(needed, wanted, reserve)?;
            if room < wanted {
                largest = room;
            }
            let start = mappings.base() + below(room) as u64;
            (Storage::Mapped { mappings, granule }, Vec::new(), start)
        } else {
            // The driver does not promise an address that is aligned to a page.
            let charge = pool.charge(bytes + PAGE_BYTES)?;
            let address = memory::allocate_device(&context, charge.bytes())?;
            (Storage::Fixed { address }, vec![charge], address.next_multiple_of(PAGE_BYTES as u64))
        };
        let base = start + metadata_bytes(pages) as u64;
        let (pool, links) = (pool.clone(), Links::default());
        let mut heap = Self { context, pool, storage: Some(storage), charges, links, base, largest };
        if heap.charges.is_empty() {
            heap.cover(pages)?;
        }
        Ok(heap)
    }

    pub(super) fn context(&self) -> &Context {
        &self.context
    }

    pub(super) fn device(&self) -> &Device {
        self.pool.device()
    }

    pub(super) fn links(&self) -> &Links {
        &self.links
    }

    pub(super) fn base(&self) -> u64 {
        self.base
    }

    /// The most bytes that the heap may have.
    pub(super) fn largest(&self) -> usize {
        self.largest
    }

    /// Waits for all work in the context, any of which may use the heap.
    pub(super) fn wait(&self) -> Result<()> {
        match self.context.synchronize() {
            Err(error) if driver::is_from_a_capture(&error) => {
                Err(Error::Capturing { operation: "waiting for a kernel heap" })
            }
            waited => {
                // No capture is under way, so this is a chance to release heaps that were dropped in one.
                self.pool.release_orphans();
                waited.map_err(|error| self.links.explain(error))
            }
        }
    }

    /// Maps what `pages` pages and their metadata still lack. A failure changes nothing.
    pub(super) fn cover(&mut self, pages: usize) -> Result<()> {
        let Some(Storage::Mapped { mappings, granule }) = &mut self.storage else {
            return Err(Error::Unsupported {
                operation: "growing a kernel heap",
                feature: "virtual memory management",
            });
        };
        let base = (self.base - mappings.base()) as usize;
        // A heap that has outgrown its addresses is beyond the limit too, so the charge below refuses it.
        let low = base.saturating_sub(metadata_bytes(pages)) / *granule * *granule;
        let high = (base + pages * PAGE_BYTES).next_multiple_of(*granule);
        let held = mappings.extent().unwrap_or(low..low);
        let missing = [low..held.start, held.end..high].into_iter().filter(|part| !part.is_empty());
        let missing: Vec<_> = missing.collect();

        let charge = self.pool.charge(missing.iter().map(Range::len).sum())?;
        for (done, part) in missing.iter().enumerate() {
            if let Err(error) = mappings.map(part.clone()) {
                for part in &missing[..done] {
                    // SAFETY: it was mapped just now, and no kernel knows of it.
                    let _ = unsafe { mappings.unmap(part.start) };
                }
                return Err(error);
            }
        }
        self.charges.push(charge);
        Ok(())
    }

    /// Gives the memory back without waiting for any kernel.
    ///
    /// # Safety
    /// No kernel uses it or will.
    pub(super) unsafe fn release(mut self) -> Result<()> {
        match self.storage.take() {
            Some(mapped @ Storage::Mapped { .. }) if !self.links.were_ever_made() => {
                // SAFETY: the caller's promise.
                unsafe { mapped.release(&self.context, Links::default()) }
            }
            // The driver waits for the whole device to free an allocation, and so would severing the links.
            other => {
                self.storage = other;
                self.orphan();
                Ok(())
            }
        }
    }

    /// Leaves the memory, still counted, for the pool to release after a later wait for the context.
    pub(super) fn orphan(&mut self) {
        let Some(storage) = self.storage.take() else { return };
        let (context, links) = (self.context.clone(), mem::take(&mut self.links));
        // SAFETY: the pool runs it after waiting for the context. No launch follows, since the heap is gone, and
        // that of a linked module promises not to come between the heap's end and this release.
        let release = Box::new(move || unsafe { storage.release(&context, links) });
        self.pool.adopt(&self.context, mem::take(&mut self.charges), release);
    }
}

impl Drop for HeapMemory {
    fn drop(&mut self) {
        // If `new` was refused there is no kernel to wait for, and a wait would spoil a capture.
        if self.charges.is_empty() || self.storage.is_none() {
            return;
        }
        let waited = self.wait();
        if matches!(waited, Err(Error::Capturing { .. })) {
            self.orphan();
        }
        let links = mem::take(&mut self.links);
        // SAFETY: the context is idle, or a failure has ended its kernels.
        let released =
            self.storage.take().map_or(Ok(()), |storage| unsafe { storage.release(&self.context, links) });
        if let Err(error) = waited.and(released) {
            self.pool.record(error);
        }
    }
}

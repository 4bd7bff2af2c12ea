//! The device memory under a kernel heap.

use std::{
    mem,
    ops::{Range, RangeInclusive},
    sync::Arc,
};

use super::layout::{PAGE_BYTES, metadata_bytes, pages_in};
use crate::{
    Error, Result,
    driver::{Context, memory, vmm},
    pool::{Charge, Pool},
};

pub(super) const SMALLEST_HEAP: usize = 1 << 20;
/// A page's state word has 23 bits for a length in pages.
const LARGEST_HEAP: usize = 512 << 30;
/// `CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED` to `CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD`.
const CAPTURE_ERRORS: RangeInclusive<u32> = 900..=908;

#[derive(Debug)]
enum Backing {
    /// A range with room on both sides of the base, and its mappings from the lowest to the highest.
    Mapped { range: vmm::AddressRange, granule: usize, mappings: Vec<Range<usize>> },
    /// One allocation, where the device has no virtual memory management.
    Fixed { address: u64 },
}

/// Memory for `pages` pages from `base` up, and for their metadata below it.
#[derive(Debug)]
pub(super) struct HeapMemory {
    context: Context,
    pool: Arc<Pool>,
    backing: Backing,
    charges: Vec<Charge>,
    base: u64,
    largest: usize,
}

impl HeapMemory {
    /// Memory for `pages_in(bytes)` pages.
    pub(super) fn new(pool: &Arc<Pool>, bytes: usize) -> Result<Self> {
        let context = pool.device().gpu("a kernel heap")?.clone();
        let largest = context.memory()?.1.min(LARGEST_HEAP);
        if !(SMALLEST_HEAP..=largest).contains(&bytes) {
            return Err(Error::HeapSize { requested: bytes, min: SMALLEST_HEAP, max: largest });
        }
        let pages = pages_in(bytes);
        let (backing, charges, start) = if pool.device().capabilities().virtual_memory {
            let granule = vmm::granularity(&context)?.next_multiple_of(PAGE_BYTES);
            let below = metadata_bytes(largest / PAGE_BYTES).next_multiple_of(granule);
            let len = below + largest.next_multiple_of(granule);
            let range = vmm::AddressRange::reserve(&context, len, granule)?;
            let start = range.base() + below as u64;
            (Backing::Mapped { range, granule, mappings: Vec::new() }, Vec::new(), start)
        } else {
            // The driver does not promise an address that is aligned to a page.
            let charge = pool.charge(bytes + PAGE_BYTES)?;
            let address = memory::allocate_device(&context, charge.bytes())?;
            (Backing::Fixed { address }, vec![charge], address.next_multiple_of(PAGE_BYTES as u64))
        };
        let base = start + metadata_bytes(pages) as u64;
        let mut heap = Self { context, pool: pool.clone(), backing, charges, base, largest };
        if heap.charges.is_empty() {
            heap.cover(pages)?;
        }
        Ok(heap)
    }

    pub(super) fn context(&self) -> &Context {
        &self.context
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
        self.context.synchronize().map_err(|error| match error {
            Error::Driver { code, .. } if CAPTURE_ERRORS.contains(&code) => {
                Error::Capturing { operation: "waiting for a kernel heap" }
            }
            error => error,
        })
    }

    /// Maps what `pages` pages and their metadata still lack. A failure changes nothing.
    pub(super) fn cover(&mut self, pages: usize) -> Result<()> {
        let Backing::Mapped { range, granule, mappings } = &mut self.backing else {
            return Err(Error::Unsupported {
                operation: "growing a kernel heap",
                feature: "virtual memory management",
            });
        };
        let base = (self.base - range.base()) as usize;
        let low = (base - metadata_bytes(pages)) / *granule * *granule;
        let high = (base + pages * PAGE_BYTES).next_multiple_of(*granule);
        let held =
            mappings.first().zip(mappings.last()).map_or(low..low, |(first, last)| first.start..last.end);
        let missing = [low..held.start, held.end..high].into_iter().filter(|part| !part.is_empty());
        let missing: Vec<_> = missing.collect();

        let charge = self.pool.charge(missing.iter().map(Range::len).sum())?;
        for (done, part) in missing.iter().enumerate() {
            // SAFETY: `new` reserved room for the largest heap on both sides, and the part lies outside
            // what is mapped.
            if let Err(error) = unsafe { range.map(part.start, part.len()) } {
                for part in &missing[..done] {
                    // SAFETY: it was mapped just now, and no kernel knows of it.
                    let _ = unsafe { range.unmap(part.start, part.len()) };
                }
                return Err(error);
            }
        }
        mappings.extend(missing);
        mappings.sort_by_key(|part| part.start);
        self.charges.push(charge);
        Ok(())
    }
}

impl Drop for HeapMemory {
    fn drop(&mut self) {
        // `new` was refused: there is no kernel to wait for, and a wait would spoil a capture.
        if self.charges.is_empty() {
            return;
        }
        let released = self.wait().and_then(|()| match &self.backing {
            Backing::Mapped { range, mappings, .. } => mappings.iter().try_for_each(|part| {
                // SAFETY: it is one of our mappings, and the device is idle.
                unsafe { range.unmap(part.start, part.len()) }
            }),
            // SAFETY: it is our allocation, and the device is idle.
            Backing::Fixed { address } => unsafe { memory::free(&self.context, *address) },
        });
        let Err(error) = released else { return };
        // Any other failure has ended the context's kernels. These may still run, so the heap keeps its
        // addresses and its memory, and goes on counting against the limit.
        if matches!(error, Error::Capturing { .. }) {
            let backing = mem::replace(&mut self.backing, Backing::Fixed { address: 0 });
            mem::forget((backing, mem::take(&mut self.charges)));
        }
        self.pool.record(error);
    }
}

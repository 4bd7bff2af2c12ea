//! A collection while the GPU has it: what `OnDevice`, `Shards` and `Shared` have in common.

use std::{fmt, mem::ManuallyDrop, ops::Range, ptr, sync::Arc};

use cudarc::driver::CudaStream;

use super::{
    collection::{Collection, Extent, Refused},
    reach,
    staging::{Lanes, Transfer},
};
use crate::{
    allocators::{Prefetch, SharedPool, sealed::Sealed},
    driver::{
        self,
        memory::{self, Location},
    },
    error::{Error, Result},
    memory::Backing,
    order::{LastUse, Timeline},
    pool::PAGE,
};

/// The bytes that are placed for one stream, and the order of that stream's uses.
#[derive(Debug)]
pub(super) struct Part {
    pub(super) bytes: Range<usize>,
    pub(super) timeline: Timeline,
}

pub(super) struct Loan<C: Collection> {
    /// `None` once it has gone back.
    collection: Option<C>,
    /// The collection may only borrow its allocator. If the loan is forgotten, this keeps the memory.
    pool: Arc<SharedPool>,
    pub(super) extent: Extent,
    pub(super) address: u64,
    pub(super) argument: C::Argument,
    pub(super) parts: Vec<Part>,
}

impl<C: Collection> Loan<C> {
    /// Sends each stream its part. `cut` gives one range of bytes for each.
    pub(super) fn new(
        mut collection: C,
        streams: &[Arc<CudaStream>],
        operation: &'static str,
        cut: impl FnOnce(&Extent, Backing) -> Vec<Range<usize>>,
    ) -> Result<Self, Refused<C>> {
        let pool = collection.handle().pool().clone();
        let prepared = collection.locate().and_then(|(extent, argument)| {
            pool.device().gpu(operation)?;
            if streams.is_empty() {
                return Err(Error::NoStreams);
            }
            let part = |(stream, bytes)| {
                Ok(Part { bytes, timeline: reach::admit(&pool, &extent, stream, operation)? })
            };
            let parts = streams.iter().zip(cut(&extent, pool.backing())).map(part).collect::<Result<_>>()?;
            Ok((extent, extent.device_address(&pool)?, argument, parts))
        });
        let (extent, address, argument, parts) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => return Err(Refused { error, collection }),
        };
        let mut loan = Self { collection: Some(collection), pool, extent, address, argument, parts };
        match loan.send() {
            Ok(()) => Ok(loan),
            Err(error) => Err(Refused { error, collection: loan.release() }),
        }
    }

    /// Its elements may be touched only once every timeline has finished.
    pub(super) fn collection(&self) -> &C {
        self.collection.as_ref().expect("only `release` takes it")
    }

    /// The collection, and the parts that say when it may be touched.
    pub(super) fn collection_mut(&mut self) -> (&mut C, &mut [Part]) {
        (self.collection.as_mut().expect("only `release` takes it"), &mut self.parts)
    }

    fn backing(&self) -> Backing {
        self.pool.backing()
    }

    /// Gives a part a new home stream, without blocking.
    pub(super) fn move_part(&mut self, index: usize, stream: &Arc<CudaStream>) -> Result<()> {
        driver::refuse_inherited()?;
        let next = reach::admit(&self.pool, &self.extent, stream, "`move_to`")?;
        let timeline = &mut self.parts[index].timeline;
        timeline.pass_to(&next)?;
        let changes_context = timeline.home().context() != next.home().context();
        *timeline = next;
        if changes_context {
            self.prefetch(&self.parts[index], Location::Device);
        }
        Ok(())
    }

    /// Waits for the GPU and brings the bytes back. On failure the collection is dropped with the loan.
    pub(super) fn reclaim(mut self, operation: &'static str) -> Result<C> {
        self.parts.iter_mut().try_for_each(|part| part.timeline.finish(operation))?;
        if self.backing() == Backing::Device {
            let transfer = self.transfer(self.extent.returned);
            // SAFETY: every use has finished, and the loan keeps everyone else away from both sides.
            unsafe { self.pool.staging::<Lanes>().download(transfer, self.parts[0].timeline.home().get()) }?;
        }
        let moving: Vec<_> = self.parts.iter().filter(|part| self.prefetch(part, Location::Host)).collect();
        moving.iter().try_for_each(|part| part.timeline.home().get().synchronize())?;
        Ok(self.release())
    }

    /// After a failure, nothing that is queued touches the block.
    fn send(&self) -> Result<()> {
        let first = self.parts[0].timeline.home().get();
        if self.backing() == Backing::Device {
            // SAFETY: the block has no other use yet, and is held until the first stream has finished.
            unsafe { self.pool.staging::<Lanes>().upload(self.transfer(self.extent.sent), first) }?;
            if self.parts.len() > 1 {
                first.synchronize()?;
            }
        }
        for part in &self.parts {
            self.prefetch(part, Location::Device);
        }
        Ok(())
    }

    fn transfer(&self, bytes: usize) -> Transfer {
        Transfer { host: self.extent.base.as_ptr(), device: self.address, bytes }
    }

    /// Whether a prefetch was queued. It is only a hint, so a failure goes to `last_error`.
    fn prefetch(&self, part: &Part, to: Location) -> bool {
        let wanted = match self.pool.prefetch() {
            Prefetch::BothWays => true,
            Prefetch::ToDevice => to == Location::Device,
            Prefetch::Never => false,
        };
        if !wanted || self.backing() != Backing::Managed || part.bytes.len() < PAGE {
            return false;
        }
        let (stream, address) = (part.timeline.home().cudarc(), self.address + part.bytes.start as u64);
        // SAFETY: the range is managed memory of this loan's block.
        let queued = unsafe { memory::prefetch(stream, address, part.bytes.len(), to) };
        queued.map_err(|error| self.pool.record(error)).is_ok()
    }

    fn release(&mut self) -> C {
        self.collection.take().expect("a loan is released once")
    }
}

impl<C: Collection<Argument = u64>> Loan<C> {
    /// An array that is the GPU's from the start, with nothing to send.
    pub(super) fn unsent(collection: C, extent: Extent, timeline: Timeline) -> Result<Self> {
        let pool = collection.handle().pool().clone();
        let parts = vec![Part { bytes: 0..extent.sent, timeline }];
        // The loan comes first, so that a failure frees the block behind a fence.
        let mut loan = Self { collection: Some(collection), pool, extent, address: 0, argument: 0, parts };
        loan.address = extent.device_address(&loan.pool)?;
        loan.argument = loan.address;
        Ok(loan)
    }
}

impl<C: Collection> fmt::Debug for Loan<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let streams: Vec<_> =
            self.parts.iter().map(|part| part.timeline.home().cudarc().cu_stream()).collect();
        let Extent { len, sent, .. } = self.extent;
        write!(
            f,
            "{len} elements, {sent} bytes of {:?} memory at {:#x}, on {streams:?}",
            self.backing(),
            self.address
        )
    }
}

impl<C: Collection> Drop for Loan<C> {
    fn drop(&mut self) {
        // If the GPU never learned of the block, the collection frees it as usual.
        let Some(collection) = self.collection.take_if(|_| self.extent.sent > 0) else { return };
        let collection = ManuallyDrop::new(collection);
        let last_use = Arc::new(LastUse::new(self.parts.drain(..).map(|part| part.timeline)));
        // SAFETY: the block and the handle are all that the collection owns, and it is not used again.
        unsafe {
            self.pool.deallocate_after(self.extent.base, self.extent.layout, last_use);
            drop(ptr::read(collection.handle()));
        }
    }
}

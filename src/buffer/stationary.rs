//! The memory of a buffer that never moves: addresses for its greatest length, mapped as far as it has grown.

use std::mem;

use super::storage::{Storage, peers_of};
use crate::{
    alloc::{
        memory::Mappings,
        pool::{Charge, Pool},
    },
    error::Result,
    sys::os::GRANULE,
};

/// The driver unmaps only whole mappings, so this is the most that shrinking leaves behind.
const MAX_MAPPING: usize = 32 << 20;

pub(super) struct Stationary {
    mappings: Mappings,
    /// One for each mapping, in the order of their addresses.
    charges: Vec<Charge>,
    mapped: usize,
    pub(super) max_len: usize,
}

impl Stationary {
    pub(super) fn reserve(
        pool: &Pool,
        max_len: usize,
        max_bytes: usize,
        operation: &'static str,
    ) -> Result<Self> {
        let addresses = max_bytes.max(1).next_multiple_of(GRANULE);
        let mappings = Mappings::reserve_for(peers_of(pool, operation)?, addresses, GRANULE)?;
        Ok(Self { mappings, charges: Vec::new(), mapped: 0, max_len })
    }

    pub(super) fn address(&self) -> u64 {
        self.mappings.base()
    }

    pub(super) fn mapped(&self) -> usize {
        self.mapped
    }

    /// Maps the first `bytes`, which are within the addresses. A failure changes nothing.
    pub(super) fn grow_to(&mut self, pool: &Pool, bytes: usize) -> Result<()> {
        let (before, end) = (self.mapped, bytes.next_multiple_of(GRANULE));
        if end <= before {
            return Ok(());
        }
        let mut charge = pool.charge(end - before)?;
        for start in (before..end).step_by(MAX_MAPPING) {
            let part = start..end.min(start + MAX_MAPPING);
            if let Err(error) = self.mappings.map(part.clone()) {
                // SAFETY: nobody has seen the new mappings.
                return unsafe { self.shrink_to(before) }.and(Err(error));
            }
            self.charges.push(charge.split_off(part.len()));
            self.mapped = part.end;
        }
        Ok(())
    }

    /// Gives back the mappings that hold none of the first `bytes`.
    ///
    /// # Safety
    /// No queued work uses them.
    pub(super) unsafe fn shrink_to(&mut self, bytes: usize) -> Result<()> {
        while let Some(start) =
            self.charges.last().map(|last| self.mapped - last.bytes()).filter(|&it| it >= bytes)
        {
            // SAFETY: the caller's promise.
            unsafe { self.mappings.unmap(start) }?;
            self.charges.pop();
            self.mapped = start;
        }
        Ok(())
    }
}

impl Storage for Stationary {
    fn charged(&self) -> usize {
        self.mapped
    }
}

impl Drop for Stationary {
    fn drop(&mut self) {
        // SAFETY: a storage is dropped only once all work on it is done.
        if unsafe { self.shrink_to(0) }.is_err() {
            // The memory is still taken, so it still counts.
            mem::forget(mem::take(&mut self.charges));
        }
    }
}

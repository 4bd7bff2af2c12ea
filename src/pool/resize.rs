//! Grows and shrinks blocks, in place where their neighbours allow.

use std::{alloc::Layout, ptr::NonNull};

use super::{Pool, placement::Shape};
use crate::error::Result;

impl Pool {
    /// Gives a block another layout, and keeps the bytes that both have. A failure changes nothing.
    ///
    /// # Safety
    /// As [`Self::deallocate`]. After a success, only the returned pointer may be used.
    pub(crate) unsafe fn reallocate(
        &self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<u8>> {
        let address = block.addr().get();
        let (from, to) = (Shape::of(old), Shape::of(new));
        // A slot that stays does not grow, so it keeps the alignment that is promised for its size.
        let is_aligned = address.is_multiple_of(new.align());
        let may_stay = is_aligned && old.size() != 0 && new.size() != 0 && self.check(new).is_ok();
        let stay = || {
            self.count(new.size() as isize - old.size() as isize);
            // The caller's pointer may reach no further than the old size.
            Ok(super::pointer(address))
        };
        if may_stay && (from.size == to.size || self.resize_run(address, from, to).is_some()) {
            return stay();
        }
        match self.allocate_unrecorded(new) {
            Ok(moved) => {
                // SAFETY: both blocks are live, so they are disjoint, and each holds that many bytes.
                unsafe {
                    block.copy_to_nonoverlapping(moved, old.size().min(new.size()));
                    self.deallocate(block, old);
                }
                Ok(moved)
            }
            // With nowhere to move to, a larger block can pass for a smaller one.
            Err(_) if may_stay && to.size < from.size => {
                if self.stock.slot_around(address).is_none() {
                    self.stock.central().resize(address, to.size);
                }
                stay()
            }
            Err(error) => {
                self.record(error.clone());
                Err(error)
            }
        }
    }

    fn resize_run(&self, address: usize, from: Shape, to: Shape) -> Option<()> {
        // A slot can have any shape of its size, so only its address tells.
        if from.slab_class().is_some()
            || to.slab_class().is_some()
            || self.stock.slot_around(address).is_some()
        {
            return None;
        }
        let resized = self.stock.central().resize(address, to.size);
        resized.or_else(|| self.supply.extend_run(address, to.size))
    }
}

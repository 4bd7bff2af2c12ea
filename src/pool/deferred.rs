//! Frees that wait for a GPU.

use std::{alloc::Layout, ptr::NonNull, sync::Arc};

use super::{Pool, class::Shape, pointer, sync::lock, waiting::Entry};
use crate::{error::Result, order::Fence};

impl Pool {
    /// Frees a block once `fence` has passed. It never waits for that, and makes no driver call.
    ///
    /// # Safety
    /// As [`Self::deallocate`], except that work before the fence may still use the block.
    pub(crate) unsafe fn deallocate_after(&self, block: NonNull<u8>, layout: Layout, fence: Arc<dyn Fence>) {
        let stream = fence.stream();
        if layout.size() != 0
            && let Ok(mut central) = self.central()
            && let Some(block) = central.blocks.around(block.addr().get())
        {
            central.count(0, layout.size());
            central.waiting.push(block, stream, fence);
        }
    }

    /// A block for work on `stream` alone. Earlier work on that stream may still be using it, so the
    /// CPU must not touch it, nor free it without a fence, until the stream has caught up.
    pub(crate) fn allocate_on(&self, layout: Layout, stream: u64) -> Result<NonNull<u8>> {
        let mut ended = Vec::new();
        if layout.size() != 0 && self.check(layout).is_ok() {
            let central = &mut *self.central()?;
            if let Some(address) =
                central.waiting.reuse(stream, Shape::of(layout), &mut central.blocks, &mut ended)
            {
                central.count(layout.size(), 0);
                return Ok(pointer(address));
            }
        }
        self.allocate(layout)
    }

    /// Frees the blocks whose fences have passed. It asks each stream only as far as its first that
    /// has not.
    pub(super) fn collect(&self) {
        let Ok(fronts) = self.central().map(|central| central.waiting.fronts(u64::MAX)) else { return };
        for front in fronts {
            let mut next = Some(front);
            while let Some(entry) =
                next.filter(|entry| self.or_record(entry.fence.has_passed()) == Some(true))
            {
                next = self.settle(&entry);
            }
        }
    }

    /// Waits for the oldest fence before `ticket` that can be waited for, and frees its block.
    /// `Ok(false)` if there is none, and an error if there are only fences that fail.
    pub(super) fn wait_for_one(&self, ticket: u64) -> Result<bool> {
        let fronts = self.central()?.waiting.fronts(ticket);
        let mut outcome = Ok(false);
        for entry in fronts {
            match entry.fence.wait() {
                Ok(()) => {
                    self.settle(&entry);
                    return Ok(true);
                }
                Err(error) => outcome = Err(error),
            }
        }
        outcome
    }

    /// Waits for every block that is waiting now. Those that come later cannot keep it going.
    pub(super) fn wait_for_all(&self) {
        let Ok(ticket) = self.central().map(|central| central.waiting.next_ticket()) else { return };
        self.collect();
        while self.or_record(self.wait_for_one(ticket)) == Some(true) {}
    }

    fn settle(&self, passed: &Entry) -> Option<Entry> {
        let central = &mut *lock(&self.central);
        central.waiting.settle(passed, &mut central.blocks)
    }
}

//! Blocks that one owner frees and takes again, and that nobody else may have meanwhile.

use std::{alloc::Layout, ptr::NonNull, sync::Arc};

use super::{
    Fence,
    pieces::{Located, Pieces},
    waiting::{Batch, Queue},
};
use crate::alloc::pool::{Pool, placement::Shape, pointer};

const ONLY_BATCH: Batch = Batch { queue: Queue::Alone(0), ticket: 0 };

/// Its blocks are all of one pool, where they count as in use.
#[derive(Default)]
pub(crate) struct PrivateBlocks(Pieces);

impl Pool {
    pub(crate) fn take_private(
        &self,
        PrivateBlocks(pieces): &mut PrivateBlocks,
        layout: Layout,
    ) -> Option<NonNull<u8>> {
        if layout.size() == 0 || self.check(layout).is_err() {
            return None;
        }
        let shape = Shape::of(layout);
        let found = pieces.find(ONLY_BATCH.queue, shape, |_| true)?;
        self.count(layout.size() as isize - shape.size as isize);
        Some(pointer(pieces.take(&found, shape.size, &self.caches)))
    }

    /// # Safety
    /// As [`Self::deallocate`], except that whoever takes from the stash is ordered after the block's uses.
    pub(crate) unsafe fn keep_private(
        &self,
        PrivateBlocks(pieces): &mut PrivateBlocks,
        block: NonNull<u8>,
        layout: Layout,
    ) {
        if let Some(block) = Located::at(block.addr().get(), &self.caches).filter(|_| layout.size() != 0) {
            self.count(block.len() as isize - layout.size() as isize);
            pieces.add(block, ONLY_BATCH, &self.caches);
        }
    }

    /// # Safety
    /// The stash is this pool's, and only work before the fence uses its blocks.
    pub(crate) unsafe fn free_private_after(
        &self,
        PrivateBlocks(pieces): PrivateBlocks,
        fence: Arc<dyn Fence>,
    ) {
        self.count(-(pieces.bytes() as isize));
        pieces.all().for_each(|piece| self.growth.deferred.push(piece.address, fence.clone()));
    }
}

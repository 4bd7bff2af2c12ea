//! The blocks that were freed last, in a short list.
//!
//! A loop of temporaries takes its blocks straight back. Sorting them into batches and trees in between would be
//! half of its cost, so that is put off until anything else looks at the waiting blocks.

use std::{iter, sync::Arc};

use super::{Fence, pieces::Located};
use crate::alloc::pool::{cache::Caches, placement::Shape};

/// A search of this many costs about as much as one change to a tree.
pub(super) const CAPACITY: usize = 32;

struct Freed {
    block: Located,
    /// That of the fence, at hand.
    stream: Option<u64>,
    fence: Arc<dyn Fence>,
}

/// A block of the list, until the list changes.
#[derive(Clone, Copy)]
pub(super) struct Fit {
    index: usize,
    pub(super) len: usize,
}

/// Oldest first. Touching runs behind one fence are one block.
#[derive(Default)]
pub(super) struct Recent(Vec<Freed>);

impl Recent {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The fence is kept, so no share that is dropped here is its last.
    pub(super) fn add(&mut self, mut block: Located, fence: Arc<dyn Fence>, caches: &Caches) {
        while block.is_run()
            && let Some(index) =
                self.0.iter().rposition(|it| it.block.touches(&block) && Arc::ptr_eq(&it.fence, &fence))
        {
            block.join(&self.0.remove(index).block, caches);
        }
        self.0.push(Freed { block, stream: fence.stream(), fence });
    }

    /// The stream's shortest block that holds `shape`, and of those the latest, which is the likeliest to be in the
    /// GPU's cache.
    pub(super) fn best_fit(&self, stream: u64, shape: Shape) -> Option<Fit> {
        let (is_run, mut best) = (shape.slab_class().is_none(), None::<Fit>);
        for (index, it) in self.0.iter().enumerate().rev() {
            let len = it.block.len();
            let is_better = (shape.size..best.map_or(usize::MAX, |best| best.len)).contains(&len);
            if is_better && it.block.holds(shape, is_run) && it.stream == Some(stream) {
                best = Some(Fit { index, len });
                if len == shape.size {
                    break;
                }
            }
        }
        best
    }

    /// Takes `size` bytes from the block's start, and gives their address. If that was all of it, its fence goes to
    /// `unused`, to be dropped with no lock held.
    pub(super) fn take(
        &mut self,
        fit: Fit,
        size: usize,
        caches: &Caches,
        unused: &mut Option<Arc<dyn Fence>>,
    ) -> usize {
        let address = self.0[fit.index].block.address();
        if fit.len == size {
            *unused = Some(self.0.remove(fit.index).fence);
        } else {
            self.0[fit.index].block.cut_off(size, caches);
        }
        address
    }

    pub(super) fn drain_down_to(&mut self, kept: usize) -> impl Iterator<Item = (Located, Arc<dyn Fence>)> {
        iter::from_fn(move || (self.0.len() > kept).then(|| self.0.remove(0))).map(|it| (it.block, it.fence))
    }
}

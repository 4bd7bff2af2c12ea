//! Freed blocks that a GPU may still be using.

use std::{mem, ops::Range, sync::Arc};

use super::{
    placement::{PAGE, Shape},
    stock::Stock,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
        lock,
    },
};
use crate::{
    error::{Error, Result},
    order::{Entry, Fence, Front, Ticket, Waiting},
};

/// How many of a stream's latest blocks are searched for one to reuse.
const REUSE_WINDOW: usize = 256;

struct Block {
    addresses: Range<usize>,
    /// `None` for a slot. Segments may touch, so only their page numbers show which runs can join.
    first_page: Option<usize>,
}

impl Block {
    fn pages(&self) -> Option<Range<usize>> {
        self.first_page.map(|first| first..first + self.addresses.len() / PAGE)
    }
}

/// How far one look at the fences goes, since each costs a driver call.
#[derive(Clone, Copy)]
pub(super) struct Effort {
    queues: usize,
    blocks: usize,
}

impl Effort {
    /// For every request that misses the thread's cache.
    pub(super) const GLANCE: Self = Self { queues: 8, blocks: 64 };
    /// Before the pool grows. It is repeated while it frees blocks and the request does not fit.
    pub(super) const SEARCH: Self = Self { queues: 256, blocks: 256 };
    /// For figures that are reported. No block is freed twice, so the frees have paid for this.
    pub(super) const CATCH_UP: Self = Self { queues: 256, blocks: usize::MAX };
}

/// Fences are asked and dropped with no lock held. The lock here comes before all of the stock's.
pub(super) struct Deferred {
    stock: Arc<Stock>,
    waiting: Mutex<Waiting<Block>>,
    /// The size of the blocks. It changes under the lock, and falls only once a block is back in the stock.
    bytes: AtomicUsize,
}

impl Deferred {
    pub(super) fn new(stock: Arc<Stock>) -> Self {
        Self { stock, waiting: Mutex::new(Waiting::new()), bytes: AtomicUsize::new(0) }
    }

    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.bytes.load(SeqCst)
    }

    /// The waiting blocks, and what `read` gives while none comes or goes.
    pub(super) fn blocks_and<T>(&self, read: impl FnOnce() -> T) -> (Vec<Range<usize>>, T) {
        let waiting = lock(&self.waiting);
        (waiting.items().map(|block| block.addresses.clone()).collect(), read())
    }

    /// Keeps the block at `address` until `fence` has passed.
    pub(super) fn push(&self, address: usize, fence: Arc<dyn Fence>) {
        let stream = fence.stream();
        let slot = self.stock.slot_around(address).map(|addresses| Block { addresses, first_page: None });
        let run = || {
            let central = self.stock.central();
            central
                .run(address)
                .map(|pages| Block { first_page: Some(pages.start), addresses: central.addresses(pages) })
        };
        let Some(block) = slot.or_else(run) else { return };
        let mut waiting = lock(&self.waiting);
        self.bytes.fetch_add(block.addresses.len(), SeqCst);
        waiting.push(block, stream, fence);
    }

    /// Takes a block that only earlier work on `stream` may be using.
    pub(super) fn reuse(&self, stream: u64, shape: Shape) -> Option<usize> {
        // Declared first, so that the fences are dropped after the lock is released.
        let mut ended = Vec::new();
        let mut waiting = lock(&self.waiting);
        let fits = |block: &Block| {
            block.addresses.len() == shape.size && block.addresses.start.is_multiple_of(shape.align)
        };
        let exact = waiting.latest(stream).take(REUSE_WINDOW).find(|(_, block)| fits(block));
        let address = match exact.map(|(position, block)| (position, block.addresses.start)) {
            Some((position, address)) => {
                ended.extend(waiting.remove(stream, position));
                address
            }
            None if shape.slab_class().is_some() => return None,
            None => self.join(&mut waiting, stream, shape, &mut ended)?,
        };
        self.bytes.fetch_sub(shape.size, SeqCst);
        Some(address)
    }

    /// Makes a block out of a stream's touching runs.
    fn join(
        &self,
        waiting: &mut Waiting<Block>,
        stream: u64,
        shape: Shape,
        ended: &mut Vec<Entry<Block>>,
    ) -> Option<usize> {
        let latest = waiting.latest(stream).take(REUSE_WINDOW);
        let mut runs: Vec<_> =
            latest.filter_map(|(position, block)| Some((block.pages()?, position))).collect();
        runs.sort_unstable_by_key(|(pages, _)| pages.start);
        let group = adjacent_runs(&runs, shape)?;
        let (pages, len) = (group.first()?.0.start..group.last()?.0.end, shape.size / PAGE);
        let mut positions: Vec<_> = group.iter().map(|&(_, position)| position).collect();
        let mut central = self.stock.central();
        central.recut(pages.clone(), len);
        let all = central.addresses(pages.clone());
        if len < pages.len() {
            // The rest lies within the last run, and goes on waiting for that run's fence.
            let rest =
                Block { addresses: all.start + shape.size..all.end, first_page: Some(pages.start + len) };
            *waiting.item_mut(stream, positions.pop()?)? = rest;
        }
        positions.sort_unstable();
        ended.extend(positions.into_iter().rev().filter_map(|position| waiting.remove(stream, position)));
        Some(all.start)
    }

    /// Frees blocks whose fences have passed, and says whether there was one. It asks each stream only as far as
    /// its first that has not. A fence that fails goes to `report`.
    pub(super) fn collect(&self, effort: Effort, report: impl Fn(Error)) -> bool {
        if self.bytes() == 0 {
            return false;
        }
        let (fronts, mut freed) = (lock(&self.waiting).next_turns(effort.queues), 0);
        for front in fronts {
            let mut next = Some(front);
            while let Some(front) =
                next.filter(|it| freed < effort.blocks && it.fence.has_passed().map_err(&report) == Ok(true))
            {
                next = self.settle(&front);
                freed += 1;
            }
        }
        freed != 0
    }

    /// The ticket that the next block will get.
    pub(super) fn next_ticket(&self) -> Ticket {
        lock(&self.waiting).next_ticket()
    }

    pub(super) fn has_block_before(&self, ticket: Ticket) -> bool {
        self.oldest(0..ticket).is_some()
    }

    /// Waits for the oldest fence before `ticket` that can be waited for, and frees its block. It is an error if
    /// there are only fences that fail.
    pub(super) fn wait_for_one(&self, ticket: Ticket) -> Result<()> {
        let (mut from, mut outcome) = (0, Ok(()));
        while let Some(front) = self.oldest(from..ticket) {
            outcome = front.fence.wait().map(|()| drop(self.settle(&front)));
            if outcome.is_ok() {
                break;
            }
            from = front.ticket + 1;
        }
        outcome
    }

    /// Waits for every block that is waiting now. Those that come later cannot keep it going.
    pub(super) fn wait_for_all(&self, report: impl Fn(Error)) {
        let (mut from, ticket) = (0, self.next_ticket());
        while let Some(front) = self.oldest(from..ticket) {
            match front.fence.wait() {
                Ok(()) => drop(self.settle(&front)),
                Err(error) => report(error),
            }
            from = front.ticket + 1;
        }
    }

    /// Forgets every fence, and leaves the blocks taken.
    pub(super) fn abandon(&self) {
        let _fences = mem::replace(&mut *lock(&self.waiting), Waiting::new());
    }

    fn oldest(&self, tickets: Range<Ticket>) -> Option<Front> {
        lock(&self.waiting).oldest(tickets)
    }

    fn settle(&self, passed: &Front) -> Option<Front> {
        let mut waiting = lock(&self.waiting);
        let (Block { addresses, .. }, next) = waiting.settle(passed)?;
        self.stock.give(addresses.start, addresses.len());
        self.bytes.fetch_sub(addresses.len(), SeqCst);
        next
    }
}

/// The lowest stretch of touching runs that holds `shape`, with none to spare at its end.
fn adjacent_runs<T>(runs: &[(Range<usize>, T)], shape: Shape) -> Option<&[(Range<usize>, T)]> {
    runs.chunk_by(|low, high| low.0.end == high.0.start).find_map(|touching| {
        let first = touching.iter().position(|run| (run.0.start * PAGE).is_multiple_of(shape.align))?;
        let end = touching[first].0.start + shape.size / PAGE;
        Some(&touching[first..=touching.iter().position(|run| run.0.end >= end)?])
    })
}

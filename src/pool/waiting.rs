//! Freed blocks that a GPU may still be using.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use super::{
    blocks::Blocks,
    class::{PAGE, Shape},
};
use crate::order::Fence;

/// How many of a stream's latest blocks are searched for one to reuse.
const REUSE_WINDOW: usize = 256;

#[derive(Clone)]
pub(super) struct Entry {
    /// Tells it from a later entry for the same address.
    ticket: u64,
    address: usize,
    size: usize,
    pub(super) fence: Arc<dyn Fence>,
}

/// One stream's entries, oldest first, which is the order that they pass in. Never empty.
struct Queue {
    stream: Option<u64>,
    entries: VecDeque<Entry>,
}

#[derive(Default)]
pub(super) struct Waiting {
    queues: Vec<Queue>,
    next_ticket: u64,
    /// The sum of the entries' sizes.
    bytes: usize,
}

impl Waiting {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = Range<usize>> {
        let entries = self.queues.iter().flat_map(|queue| &queue.entries);
        entries.map(|entry| entry.address..entry.address + entry.size)
    }

    pub(super) fn push(&mut self, block: Range<usize>, stream: Option<u64>, fence: Arc<dyn Fence>) {
        let entry = Entry { ticket: self.next_ticket, address: block.start, size: block.len(), fence };
        self.next_ticket += 1;
        self.bytes += entry.size;
        match self.queue(stream) {
            Some(index) => self.queues[index].entries.push_back(entry),
            None => self.queues.push(Queue { stream, entries: [entry].into() }),
        }
    }

    /// The number that the next entry will have.
    pub(super) fn next_ticket(&self) -> u64 {
        self.next_ticket
    }

    /// The first entry of each queue, if it came before `ticket`; oldest first.
    pub(super) fn fronts(&self, ticket: u64) -> Vec<Entry> {
        let fronts = self.queues.iter().filter_map(|queue| queue.entries.front());
        let mut fronts: Vec<_> = fronts.filter(|entry| entry.ticket < ticket).cloned().collect();
        fronts.sort_unstable_by_key(|entry| entry.ticket);
        fronts
    }

    /// Frees the block of a front entry whose fence has passed, unless another thread has freed or
    /// reused it meanwhile, and gives the entry after it. `passed` keeps the fence from being
    /// dropped under the lock.
    pub(super) fn settle(&mut self, passed: &Entry, blocks: &mut Blocks) -> Option<Entry> {
        let is_front =
            |queue: &Queue| queue.entries.front().is_some_and(|entry| entry.ticket == passed.ticket);
        let index = self.queues.iter().position(is_front)?;
        let next = self.queues[index].entries.get(1).cloned();
        // Not `passed.address`: the start of the block may have been reused.
        blocks.give(self.remove(index, 0)?.address);
        next
    }

    /// Takes a block that only earlier work on `stream` may be using. The entries that this ends go
    /// to `ended`, to be dropped once the lock is released.
    pub(super) fn reuse(
        &mut self,
        stream: u64,
        shape: Shape,
        blocks: &mut Blocks,
        ended: &mut Vec<Entry>,
    ) -> Option<usize> {
        let index = self.queue(Some(stream))?;
        let latest = || self.queues[index].entries.iter().enumerate().rev().take(REUSE_WINDOW);
        let fits = |entry: &Entry| entry.size == shape.size && entry.address.is_multiple_of(shape.align);
        if let Some((position, _)) = latest().find(|(_, entry)| fits(entry)) {
            ended.extend(self.remove(index, position));
            return ended.last().map(|entry| entry.address);
        }
        if shape.slab_class().is_some() {
            return None;
        }

        let mut runs: Vec<_> =
            latest().filter_map(|(at, entry)| Some((blocks.run(entry.address)?, at))).collect();
        runs.sort_unstable_by_key(|(pages, _)| pages.start);
        let group = adjacent_runs(&runs, shape)?;
        let (first, last) = (group.first()?, group.last()?);
        let mut positions: Vec<_> = group.iter().map(|&(_, position)| position).collect();
        if let Some(rest) = blocks.recut(first.0.start..last.0.end, shape.size / PAGE) {
            // The rest lies within the last run, and goes on waiting for that run's fence.
            let entry = &mut self.queues[index].entries[last.1];
            let reused = rest - entry.address;
            (entry.address, entry.size) = (rest, entry.size - reused);
            self.bytes -= reused;
            positions.pop();
        }
        positions.sort_unstable();
        ended.extend(positions.into_iter().rev().filter_map(|position| self.remove(index, position)));
        Some(blocks.space.address(first.0.start))
    }

    /// Forgets every entry, and leaves their blocks taken.
    pub(super) fn abandon(&mut self) -> impl Sized + use<> {
        self.bytes = 0;
        std::mem::take(&mut self.queues)
    }

    fn queue(&self, stream: Option<u64>) -> Option<usize> {
        self.queues.iter().position(|queue| stream.is_some() && queue.stream == stream)
    }

    fn remove(&mut self, queue: usize, position: usize) -> Option<Entry> {
        let entry = self.queues[queue].entries.remove(position)?;
        self.bytes -= entry.size;
        if self.queues[queue].entries.is_empty() {
            self.queues.swap_remove(queue);
        }
        Some(entry)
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

//! Fences that something waits behind, in a queue for each stream.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::Arc,
};

use super::Fence;

/// Numbers the batches in the order of their arrival.
pub(crate) type Ticket = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Queue {
    Stream(u64),
    /// For one fence of several streams, which passes in no order with any other.
    Alone(Ticket),
}

/// Names all that waits behind one fence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Batch {
    pub(crate) queue: Queue,
    pub(crate) ticket: Ticket,
}

/// A batch with a share in its fence, which keeps that from being dropped under a lock.
#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) batch: Batch,
    pub(crate) fence: Arc<dyn Fence>,
}

#[derive(Default)]
pub(crate) struct Waiting {
    /// Oldest first, which is the order that they pass in. None is empty.
    queues: BTreeMap<Queue, VecDeque<Entry>>,
    /// The queues, by the tickets of their oldest entries.
    fronts: BTreeMap<Ticket, Queue>,
    next_ticket: Ticket,
    /// Where [`Self::next_turns`] goes on.
    cursor: Ticket,
}

impl Waiting {
    pub(crate) fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    pub(crate) fn queue_count(&self) -> usize {
        self.queues.len()
    }

    /// The fence's batch, which is a new one unless the fence is its stream's latest.
    pub(crate) fn join(&mut self, fence: &Arc<dyn Fence>) -> Batch {
        let ticket = self.next_ticket;
        let queue = fence.stream().map_or(Queue::Alone(ticket), Queue::Stream);
        let entries = self.queues.entry(queue).or_default();
        match entries.back() {
            Some(latest) if Arc::ptr_eq(&latest.fence, fence) => return latest.batch,
            Some(_) => {}
            None => _ = self.fronts.insert(ticket, queue),
        }
        self.next_ticket += 1;
        let batch = Batch { queue, ticket };
        entries.push_back(Entry { batch, fence: fence.clone() });
        batch
    }

    pub(crate) fn next_ticket(&self) -> Ticket {
        self.next_ticket
    }

    pub(crate) fn fence(&self, batch: Batch) -> Option<&Arc<dyn Fence>> {
        let entries = self.queues.get(&batch.queue)?;
        Some(&entries[position(entries, batch)?].fence)
    }

    pub(crate) fn front(&self, queue: Queue) -> Option<&Entry> {
        self.queues.get(&queue)?.front()
    }

    /// The fronts of the queues that have these tickets, oldest first.
    pub(crate) fn fronts(&self, tickets: Range<Ticket>) -> impl Iterator<Item = &Entry> {
        self.fronts.range(tickets).map(|(_, queue)| &self.queues[queue][0])
    }

    /// Up to `count` fronts. Repeated calls go round all of them.
    pub(crate) fn next_turns(&mut self, count: usize) -> Vec<Entry> {
        let round = self.fronts(self.cursor..Ticket::MAX).chain(self.fronts(0..self.cursor));
        let fronts: Vec<_> = round.take(count).cloned().collect();
        self.cursor = fronts.last().map_or(0, |front| front.batch.ticket + 1);
        fronts
    }

    /// The entries at the ends of the queues that have no event yet.
    pub(crate) fn unrecorded(&self) -> impl Iterator<Item = &Entry> {
        let latest_first = self.queues.values().map(|entries| entries.iter().rev());
        latest_first.flat_map(|entries| entries.take_while(|entry| !entry.fence.is_recorded()))
    }

    /// Dropping the entry may drop its fence, so that is left until no lock is held.
    pub(crate) fn remove(&mut self, batch: Batch) -> Option<Entry> {
        let entries = self.queues.get_mut(&batch.queue)?;
        let position = position(entries, batch)?;
        let entry = entries.remove(position);
        if position == 0 {
            self.fronts.remove(&batch.ticket);
            match entries.front() {
                Some(next) => _ = self.fronts.insert(next.batch.ticket, batch.queue),
                None => _ = self.queues.remove(&batch.queue),
            }
        }
        entry
    }
}

fn position(entries: &VecDeque<Entry>, batch: Batch) -> Option<usize> {
    entries.binary_search_by_key(&batch.ticket, |entry| entry.batch.ticket).ok()
}

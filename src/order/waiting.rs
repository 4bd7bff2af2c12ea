//! Things that wait for fences, in a queue for each stream.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::Arc,
};

use super::Fence;

/// Numbers the entries in the order of their arrival.
pub(crate) type Ticket = u64;

pub(crate) struct Entry<T> {
    ticket: Ticket,
    fence: Arc<dyn Fence>,
    pub(crate) item: T,
}

/// The oldest entry of a queue. Its share in the fence keeps that from being dropped under a lock.
pub(crate) struct Front {
    pub(crate) ticket: Ticket,
    pub(crate) fence: Arc<dyn Fence>,
}

impl<T> From<&Entry<T>> for Front {
    fn from(entry: &Entry<T>) -> Self {
        Self { ticket: entry.ticket, fence: entry.fence.clone() }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Queue {
    Stream(u64),
    /// For one fence of several streams, which passes in no order with any other.
    Alone(Ticket),
}

pub(crate) struct Waiting<T> {
    /// Oldest first, which is the order that they pass in. None is empty.
    queues: BTreeMap<Queue, VecDeque<Entry<T>>>,
    /// The queues, by the tickets of their fronts.
    fronts: BTreeMap<Ticket, Queue>,
    next_ticket: Ticket,
    /// Where [`Self::next_turns`] goes on.
    cursor: Ticket,
}

impl<T> Waiting<T> {
    pub(crate) fn new() -> Self {
        Self { queues: BTreeMap::new(), fronts: BTreeMap::new(), next_ticket: 0, cursor: 0 }
    }

    pub(crate) fn items(&self) -> impl Iterator<Item = &T> {
        self.queues.values().flatten().map(|entry| &entry.item)
    }

    /// `stream` is the fence's.
    pub(crate) fn push(&mut self, item: T, stream: Option<u64>, fence: Arc<dyn Fence>) {
        let ticket = self.next_ticket;
        self.next_ticket += 1;
        let queue = stream.map_or(Queue::Alone(ticket), Queue::Stream);
        let entries = self.queues.entry(queue).or_default();
        if entries.is_empty() {
            self.fronts.insert(ticket, queue);
        }
        entries.push_back(Entry { ticket, fence, item });
    }

    pub(crate) fn next_ticket(&self) -> Ticket {
        self.next_ticket
    }

    /// The oldest front among these tickets.
    pub(crate) fn oldest(&self, tickets: Range<Ticket>) -> Option<Front> {
        self.fronts.range(tickets).next().map(|(_, queue)| Front::from(&self.queues[queue][0]))
    }

    /// Up to `count` fronts. Repeated calls go round all of them.
    pub(crate) fn next_turns(&mut self, count: usize) -> Vec<Front> {
        let round = self.fronts.range(self.cursor..).chain(self.fronts.range(..self.cursor));
        let fronts: Vec<_> =
            round.take(count).map(|(_, queue)| Front::from(&self.queues[queue][0])).collect();
        self.cursor = fronts.last().map_or(0, |front| front.ticket + 1);
        fronts
    }

    /// Takes the item of a front whose fence has passed, and gives the front after it. `None` if another thread
    /// has taken it meanwhile.
    pub(crate) fn settle(&mut self, passed: &Front) -> Option<(T, Option<Front>)> {
        let queue = *self.fronts.get(&passed.ticket)?;
        let next = self.queues[&queue].get(1).map(Front::from);
        Some((self.remove_from(queue, 0)?.item, next))
    }

    /// A stream's items with their positions, newest first.
    pub(crate) fn latest(&self, stream: u64) -> impl Iterator<Item = (usize, &T)> + Clone {
        let entries = self.queues.get(&Queue::Stream(stream)).into_iter();
        entries.flat_map(|entries| entries.iter().map(|entry| &entry.item).enumerate().rev())
    }

    pub(crate) fn item_mut(&mut self, stream: u64, position: usize) -> Option<&mut T> {
        Some(&mut self.queues.get_mut(&Queue::Stream(stream))?.get_mut(position)?.item)
    }

    /// Dropping the entry may drop its fence, so that is left until no lock is held.
    pub(crate) fn remove(&mut self, stream: u64, position: usize) -> Option<Entry<T>> {
        self.remove_from(Queue::Stream(stream), position)
    }

    fn remove_from(&mut self, queue: Queue, position: usize) -> Option<Entry<T>> {
        let entries = self.queues.get_mut(&queue)?;
        let entry = entries.remove(position)?;
        if position == 0 {
            self.fronts.remove(&entry.ticket);
            match entries.front() {
                Some(next) => _ = self.fronts.insert(next.ticket, queue),
                None => _ = self.queues.remove(&queue),
            }
        }
        Some(entry)
    }
}

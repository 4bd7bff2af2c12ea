//! Free runs that any thread may take whole, under a lock for each class. They keep threads from meeting at the
//! buddy, where one call touches dozens of cache lines.

use std::{array, iter};

use crate::pool::{
    placement::{Bins, CLASSES, Central, Class, PAGE},
    sync::{BriefLock, MutexGuard},
};

/// The most runs on a shelf.
const MAX_RUNS: usize = 1024;
/// A shelf that overflows makes room for half of what it holds, up to this many runs.
const MAX_ROOM_MADE: usize = 32;
/// A shelf holds this much for each thread, counting at least two and at most eight.
const BYTES_PER_THREAD: usize = 8 << 20;
/// When several threads share the pool, an empty shelf takes up to this many runs and bytes from the buddy.
const BATCH_RUNS: usize = 16;
const BATCH_BYTES: usize = 512 << 10;

pub(super) struct Shelves([BriefLock<Vec<usize>>; CLASSES]);

/// The classes that a run can have.
fn run_classes() -> impl Iterator<Item = Class> {
    Class::all().filter(|class| class.size().is_multiple_of(PAGE))
}

/// In each call, `threads` says how many to keep runs for. It is asked under the shelf's lock, so that a shelf
/// which has been cleared for a scarcity stays empty.
impl Shelves {
    pub(super) fn new() -> Self {
        Self(array::from_fn(|_| BriefLock::default()))
    }

    /// Takes a run, from the buddy if the shelf has none, and some more for `bins`.
    pub(super) fn take(
        &self,
        class: Class,
        bins: Option<&mut Bins>,
        central: &BriefLock<Central>,
        threads: impl FnOnce() -> usize,
    ) -> Option<usize> {
        let mut shelf = self.0[class.index()].lock();
        if shelf.is_empty() {
            let count = if threads() > 1 { (BATCH_BYTES / class.size()).clamp(1, BATCH_RUNS) } else { 1 };
            let mut central = central.lock();
            shelf.extend(iter::from_fn(|| central.take(class.shape())).take(count));
            shelf.reverse();
        }
        let run = shelf.pop()?;
        if let Some(bins) = bins {
            bins.refill(class, |room| {
                room.iter_mut().map_while(|place| shelf.pop().map(|run| *place = run)).count()
            });
        }
        Some(run)
    }

    /// Shelves runs. If they do not fit, the oldest go back to the buddy.
    pub(super) fn give(
        &self,
        class: Class,
        runs: &[usize],
        central: &BriefLock<Central>,
        threads: impl FnOnce() -> usize,
    ) {
        let mut shelf = self.0[class.index()].lock();
        shelf.extend_from_slice(runs);
        let most_bytes = match threads() {
            0 => 0,
            threads => BYTES_PER_THREAD * threads.clamp(2, 8),
        };
        if shelf.len() > MAX_RUNS || shelf.len() * class.size() > most_bytes {
            let most = MAX_RUNS.min(most_bytes / class.size());
            let leaving = shelf.len() - most + MAX_ROOM_MADE.min(most / 2);
            let mut central = central.lock();
            shelf.drain(..leaving).for_each(|run| central.give(run));
        }
    }

    pub(super) fn bytes(&self) -> usize {
        run_classes().map(|class| self.0[class.index()].lock().len() * class.size()).sum()
    }

    /// Gives every run back to the buddy, and says whether there was one.
    pub(super) fn clear(&self, central: &BriefLock<Central>) -> bool {
        run_classes().fold(false, |found, class| {
            let mut shelf = self.0[class.index()].lock();
            let is_stocked = !shelf.is_empty();
            if is_stocked {
                let mut central = central.lock();
                shelf.drain(..).for_each(|run| central.give(run));
            }
            found | is_stocked
        })
    }

    pub(super) fn lock_all(&self) -> Vec<MutexGuard<'_, Vec<usize>>> {
        run_classes().map(|class| self.0[class.index()].lock()).collect()
    }
}

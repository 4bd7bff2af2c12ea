//! Free runs that any thread may take whole, under a lock for each class. They keep threads from meeting at the
//! buddy, where one call touches dozens of cache lines.

use std::array;

use super::pages::Pages;
use crate::pool::{
    placement::{Bins, CLASSES, Class, SLOT_CLASSES},
    sync::{BriefLock, MutexGuard},
};

/// A shelf holds this much for each thread, counting at least two and at most eight.
const BYTES_PER_THREAD: usize = 8 << 20;
/// A shelf that overflows makes room for half of what it holds, up to this many runs.
const MAX_ROOM_MADE: usize = 32;
/// When several threads share the pool, an empty shelf takes up to this much from the buddy.
const BATCH_BYTES: usize = 512 << 10;

pub(super) struct Shelves([BriefLock<Vec<usize>>; CLASSES - SLOT_CLASSES]);

impl Shelves {
    pub(super) fn new() -> Self {
        Self(array::from_fn(|_| BriefLock::default()))
    }

    /// Takes a run, from the buddy if the shelf has none, and some more for `bins`.
    pub(super) fn take(&self, class: Class, bins: Option<&mut Bins>, pages: &Pages) -> Option<usize> {
        let mut shelf = self.lock(class);
        if shelf.is_empty() {
            shelf.resize(if pages.threads_served() > 1 { BATCH_BYTES.div_ceil(class.size()) } else { 1 }, 0);
            let count = pages.central().take_several(class.size(), &mut shelf);
            shelf.truncate(count);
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
    pub(super) fn give(&self, class: Class, runs: &[usize], pages: &Pages) {
        let mut shelf = self.lock(class);
        shelf.extend(runs.iter().copied());
        let most_bytes = match pages.threads_served() {
            0 => 0,
            threads => BYTES_PER_THREAD * threads.clamp(2, 8),
        };
        if shelf.len() * class.size() > most_bytes {
            let most = most_bytes / class.size();
            let leaving = shelf.len() - most + MAX_ROOM_MADE.min(most / 2);
            shelf[..leaving].sort_unstable();
            pages.central().give_several(shelf.drain(..leaving));
        }
    }

    pub(super) fn bytes(&self) -> usize {
        (SLOT_CLASSES..CLASSES).map(Class::at).map(|class| self.lock(class).len() * class.size()).sum()
    }

    /// Gives every run back to the buddy, and says whether there was one.
    pub(super) fn clear(&self, pages: &Pages) -> bool {
        self.0.iter().fold(false, |found, shelf| {
            let mut shelf = shelf.lock();
            let is_stocked = !shelf.is_empty();
            if is_stocked {
                pages.central().give_several(shelf.drain(..));
            }
            found | is_stocked
        })
    }

    pub(super) fn lock_all(&self) -> Vec<MutexGuard<'_, Vec<usize>>> {
        self.0.iter().map(BriefLock::lock).collect()
    }

    fn lock(&self, class: Class) -> MutexGuard<'_, Vec<usize>> {
        self.0[class.index() - SLOT_CLASSES].lock()
    }
}

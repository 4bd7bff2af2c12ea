//! Keeps all the pools of a process, together, within what the machine has free.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::{
    driver::Context,
    error::{Error, Result},
    os,
};

/// What pools hold of one memory. Asking the system is not enough: managed and ordinary pages
/// count as free until they are touched, and two pools may ask at the same moment.
#[derive(Debug)]
pub(crate) struct Ledger {
    held: AtomicUsize,
    /// The most that has been seen free since `held` was last 0.
    ceiling: AtomicUsize,
}

impl Ledger {
    const fn new() -> Self {
        Self { held: AtomicUsize::new(0), ceiling: AtomicUsize::new(0) }
    }

    /// How much more pools may take while they hold `held`, and the system reports `free`.
    fn headroom(&self, held: usize, free: usize) -> usize {
        /// An eighth is left for everything else, up to this.
        const MAX_MARGIN: usize = 4 << 30;
        let ceiling = if held == 0 { free } else { self.ceiling.load(Relaxed).max(free) };
        self.ceiling.store(ceiling, Relaxed);
        free.min(ceiling.saturating_sub(held)).saturating_sub((ceiling / 8).min(MAX_MARGIN))
    }

    /// Adds `bytes` if they fit, and otherwise gives the headroom.
    fn admit(&self, bytes: usize, free: usize) -> Result<(), usize> {
        let add = |held| (bytes <= self.headroom(held, free)).then(|| held + bytes);
        self.held.fetch_update(Relaxed, Relaxed, add).map(drop).map_err(|held| self.headroom(held, free))
    }
}

/// What holds a pool's growth back, besides its limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Restraint {
    /// What other pools have left, less a margin.
    Headroom,
    /// What the system reports as free, so that a hopeless request does not first take all there is.
    Free,
    /// Nothing: it may oversubscribe.
    None,
}

/// The memory that a pool draws on.
#[derive(Clone, Debug)]
pub(crate) enum Budget {
    /// RAM that is page-locked.
    Pinned,
    /// RAM of pools on the host device that have the default limit.
    Pageable,
    /// RAM of those with a limit of their own. Much of it is never touched, so it is counted apart.
    PageableApart,
    Card(Context),
    /// RAM that no other test draws on.
    #[cfg(all(test, not(loom)))]
    Private(&'static Ledger),
}

#[cfg(all(test, not(loom)))]
impl Budget {
    pub(crate) fn private() -> Self {
        Self::Private(Box::leak(Box::new(Ledger::new())))
    }

    pub(crate) fn held(&self) -> usize {
        self.ledger().held.load(Relaxed)
    }
}

impl Budget {
    /// How many more bytes pools may take now.
    pub(crate) fn headroom(&self) -> Result<usize> {
        let ledger = self.ledger();
        Ok(ledger.headroom(ledger.held.load(Relaxed), self.free()?))
    }

    /// The size of the whole memory.
    pub(crate) fn capacity(&self) -> Result<usize> {
        match self {
            Self::Card(context) => Ok(context.memory()?.1),
            _ => Ok(os::total_ram()),
        }
    }

    /// Counts `bytes` as held, if `restraint` allows them.
    pub(crate) fn admit(&self, bytes: usize, restraint: Restraint) -> Result<()> {
        let free = if restraint == Restraint::None { usize::MAX } else { self.free()? };
        if restraint == Restraint::Headroom {
            self.ledger().admit(bytes, free).map_err(|headroom| self.shortage(bytes, headroom))
        } else if bytes > free {
            Err(self.shortage(bytes, free))
        } else {
            self.ledger().held.fetch_add(bytes, Relaxed);
            Ok(())
        }
    }

    pub(crate) fn refund(&self, bytes: usize) {
        self.ledger().held.fetch_sub(bytes, Relaxed);
    }

    pub(crate) fn shortage(&self, requested: usize, free: usize) -> Error {
        let memory = if matches!(self, Self::Card(_)) { "the card's memory" } else { "this process's RAM" };
        Error::NotEnoughMemory { requested, free, memory }
    }

    fn free(&self) -> Result<usize> {
        match self {
            Self::Card(context) => Ok(context.memory()?.0),
            _ => Ok(os::free_ram()),
        }
    }

    fn ledger(&self) -> &'static Ledger {
        static PINNED: Ledger = Ledger::new();
        static PAGEABLE: Ledger = Ledger::new();
        static PAGEABLE_APART: Ledger = Ledger::new();
        static CARDS: [Ledger; 64] = [const { Ledger::new() }; 64];
        match self {
            Self::Pinned => &PINNED,
            Self::Pageable => &PAGEABLE,
            Self::PageableApart => &PAGEABLE_APART,
            Self::Card(context) => &CARDS[context.cudarc().ordinal() % CARDS.len()],
            #[cfg(all(test, not(loom)))]
            Self::Private(ledger) => ledger,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn untouched_memory_is_not_promised_twice() {
        let ledger = Ledger::new();
        assert_eq!(ledger.admit(500, 800), Ok(()));
        assert_eq!(ledger.admit(201, 800), Err(200));
        assert_eq!(ledger.admit(200, 800), Ok(()));
    }

    #[test]
    fn touched_memory_is_not_counted_twice() {
        let ledger = Ledger::new();
        assert_eq!(ledger.admit(500, 800), Ok(()));
        assert_eq!(ledger.headroom(500, 300), 200);
    }

    #[test]
    fn the_headroom_follows_what_others_take_and_free() {
        let ledger = Ledger::new();
        assert_eq!(ledger.admit(100, 800), Ok(()));
        assert_eq!(ledger.admit(100, 150), Err(50));
        assert_eq!(ledger.headroom(100, 1600), 1300);
        assert_eq!(ledger.headroom(0, 80), 70);
        assert_eq!(ledger.headroom(0, 100 << 30), 96 << 30);
    }
}

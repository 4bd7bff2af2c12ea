//! The uses of a buffer that its home stream does not yet know of. Graphs share this with the buffer.

use std::{
    iter, mem,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak,
        atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering},
    },
};

use super::{Capture, Home, Mark, ledger::Key, lock};
use crate::{
    error::{Error, Result},
    sys::{
        driver,
        driver::{
            Context,
            stream::{Event, EventRef, GuardEvent, StreamRef},
        },
    },
};

/// Streams that get an event each. For any more the CPU waits, so half as many make a buffer forget them.
const MAX_VISITORS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    Read = 1,
    Write = 2,
}

impl Access {
    /// The weakest earlier use that this one must follow.
    fn follows(self) -> u8 {
        if self == Self::Write { Self::Read as u8 } else { Self::Write as u8 }
    }
}

/// The end of a use on another stream.
#[derive(Clone)]
pub(super) enum UseEnd {
    Guard(Arc<GuardEvent>),
    Event(Arc<Event>),
    /// No event could be had, so only the end of all the context's work is sure.
    Context(Context),
}

impl UseEnd {
    fn event(&self) -> Result<EventRef<'_>, &Context> {
        match self {
            Self::Guard(event) => Ok(event.get()),
            Self::Event(event) => Ok(event.get()),
            Self::Context(context) => Err(context),
        }
    }

    pub(super) fn wait(&self) -> Result<()> {
        self.event().map_or_else(Context::synchronize, EventRef::synchronize)
    }

    pub(super) fn hold_back(&self, stream: StreamRef<'_>) -> Result<()> {
        self.event().map_or_else(|context| stream.follow_all_of(context), |event| stream.wait_for(event))
    }

    fn has_passed(&self) -> Result<bool> {
        let unknowable = Error::Unsupported { operation: "`is_ready`", feature: "an event for every use" };
        self.event().map_or(Err(unknowable), EventRef::has_passed)
    }
}

/// Who visits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Guest {
    /// A stream, by its `unique_id`.
    Running(u64),
    /// A stream in a capture of ours, by its key, since asking for its number could spoil the capture.
    Captured(Key),
    /// Any stream of a context.
    Untracked,
}

struct Visitor {
    context: Context,
    guest: Guest,
    end: UseEnd,
    /// The strongest [`Access`] that the home stream has yet to wait for, or 0.
    pending: AtomicU8,
    /// For a captured guest, the capture that `pending` and `end` belong to. They mean nothing outside it.
    capture: AtomicU64,
    next: Link,
}

/// The list only grows behind `&self`, so a guard can borrow an event from it.
type Link = OnceLock<Box<Visitor>>;

/// Frees a dropped buffer's memory behind a fence.
pub(super) type Free = Box<dyn FnOnce(Arc<Mark>) + Send>;

/// Where the elements are, as far as a graph must know.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Gpu,
    /// A reference from `wait` may be alive.
    Shown,
    /// The collection has gone back to the CPU.
    Returned,
}

pub(super) struct State {
    pub(super) home: Home,
    pub(super) place: Place,
    /// Replays on other streams, and work on a home that was left during a capture, by their ledgers' numbers.
    away: Vec<(u64, Arc<Event>, Access)>,
    /// An event after every use so far, until the next use.
    pub(super) completion: Option<Arc<Event>>,
    /// The capture that made the buffer, while only its home has used it there.
    pub(super) made_in: Weak<Capture>,
    /// Set once the buffer is dropped. It runs when the last graph has let go too.
    pub(super) free: Option<Free>,
}

pub(super) struct Uses {
    visitors: Link,
    /// Several views can write, so a guard may be alive during any call. Nothing then counts as waited for.
    pub(super) is_split: AtomicBool,
    /// A copy into the buffer did nothing, and the CPU has yet to be told.
    pub(super) has_missed_a_write: AtomicBool,
    state: Mutex<State>,
}

impl Uses {
    pub(super) fn new(home: Home) -> Self {
        let state = State {
            home,
            place: Place::Gpu,
            away: Vec::new(),
            completion: None,
            made_in: Weak::new(),
            free: None,
        };
        let (visitors, is_split, has_missed_a_write) = Default::default();
        Self { visitors, is_split, has_missed_a_write, state: Mutex::new(state) }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Notes that a new use begins.
    pub(super) fn touch(&self) {
        let mut state = self.state();
        (state.place, state.completion) = (Place::Gpu, None);
    }

    /// Notes a use that ends with `event`, and so after any earlier one on the same stream.
    pub(super) fn note_away(&self, stream: &Home, event: Arc<Event>, access: Access) {
        let away = &mut self.state().away;
        let earlier = away.extract_if(.., |(id, ..)| *id == stream.id()).map(|(.., access)| access).max();
        away.push((stream.id(), event, access.max(earlier.unwrap_or(access))));
    }

    /// Notes a visit, and gives the event that its guard is to record. `None` if there is no room for another.
    pub(super) fn enlist(
        &self,
        context: &Context,
        guest: Guest,
        capture: u64,
        access: Access,
    ) -> Result<Option<&UseEnd>> {
        let (mut link, mut count) = (&self.visitors, 0);
        let visitor = loop {
            match link.get() {
                Some(visitor) if visitor.guest == guest && visitor.context == *context => break visitor,
                Some(visitor) => (link, count) = (&visitor.next, count + 1),
                None if count >= MAX_VISITORS && matches!(guest, Guest::Running(_)) => return Ok(None),
                None => {
                    let end = match guest {
                        Guest::Untracked => UseEnd::Context(context.clone()),
                        _ => UseEnd::Guard(Arc::new(GuardEvent::new(context)?)),
                    };
                    let (pending, capture, next) = Default::default();
                    // If another thread gets there first, the search goes on after its visitor.
                    let _ = link.set(Box::new(Visitor {
                        context: context.clone(),
                        guest,
                        end,
                        pending,
                        capture,
                        next,
                    }));
                }
            }
        };
        if visitor.capture.swap(capture, Ordering::AcqRel) != capture {
            visitor.pending.store(0, Ordering::Release);
        }
        visitor.pending.fetch_max(access as u8, Ordering::AcqRel);
        Ok(Some(&visitor.end))
    }

    /// Puts the home's later work after the uses that conflict with `access`.
    pub(super) fn settle(&self, home: &Home, access: Access) -> Result<()> {
        // Another thread's stream cannot be made to wait, nor may a capture wait for an event from outside it.
        let wait = |end: &UseEnd| match home.is_out_of_reach() || home.get().is_capturing()? {
            true => end.wait(),
            false => end.hold_back(home.get()),
        };
        for visitor in self.running(access) {
            wait(&visitor.end)?;
            if !self.is_split.load(Ordering::Relaxed) {
                // Among readers, the same stream may be starting a read whose event is still to come.
                visitor.pending.store(access.follows() - 1, Ordering::Release);
            }
        }
        for event in self.away(access) {
            wait(&UseEnd::Event(event.clone()))?;
            self.state().away.retain(|(_, other, _)| !Arc::ptr_eq(other, &event));
        }
        Ok(())
    }

    /// Puts the later work of `stream` after the visits in the same capture that conflict with `access`.
    pub(super) fn settle_in(&self, capture: u64, stream: StreamRef<'_>, access: Access) -> Result<()> {
        let is_other = |guest| matches!(guest, Guest::Captured(key) if key != Key::of(stream));
        self.conflicting(access)
            .filter(|visitor| is_other(visitor.guest) && visitor.capture.load(Ordering::Acquire) == capture)
            .try_for_each(|visitor| visitor.end.hold_back(stream))
    }

    pub(super) fn have_passed(&self) -> Result<bool> {
        self.ends(Access::Write).try_fold(true, |passed, end| Ok(passed && end.has_passed()?))
    }

    /// Forgets the visitors that have been waited for, if there are many.
    pub(super) fn forget_visitors(&mut self) {
        if self.visitors().count() < MAX_VISITORS / 2 {
            return;
        }
        let mut rest = self.visitors.take();
        while let Some(mut visitor) = rest {
            rest = visitor.next.take();
            if *visitor.pending.get_mut() != 0 && !matches!(visitor.guest, Guest::Captured(_)) {
                visitor.next = mem::take(&mut self.visitors);
                self.visitors = visitor.into();
            }
        }
    }

    fn visitors(&self) -> impl Iterator<Item = &Visitor> {
        iter::successors(self.visitors.get(), |visitor| visitor.next.get()).map(|visitor| &**visitor)
    }

    fn conflicting(&self, access: Access) -> impl Iterator<Item = &Visitor> {
        self.visitors().filter(move |visitor| visitor.pending.load(Ordering::Acquire) >= access.follows())
    }

    fn running(&self, access: Access) -> impl Iterator<Item = &Visitor> {
        self.conflicting(access).filter(|visitor| !matches!(visitor.guest, Guest::Captured(_)))
    }

    fn away(&self, access: Access) -> Vec<Arc<Event>> {
        let state = self.state();
        let conflicting = state.away.iter().filter(|(.., earlier)| *earlier as u8 >= access.follows());
        conflicting.map(|(_, event, _)| event.clone()).collect()
    }

    /// The ends of the uses that conflict with `access`, and that the home has yet to wait for.
    pub(super) fn ends(&self, access: Access) -> impl Iterator<Item = UseEnd> {
        let away = self.away(access).into_iter().map(UseEnd::Event);
        self.running(access).map(|visitor| visitor.end.clone()).chain(away)
    }
}

impl Drop for Uses {
    fn drop(&mut self) {
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        match (state.free.take(), state.home.clone()) {
            // The ledger's lock may be held for ever.
            (free, _) if driver::is_inherited() => mem::forget(free),
            (Some(free), home) => free(home.fence_after(self.ends(Access::Write))),
            (None, _) => {}
        }
    }
}

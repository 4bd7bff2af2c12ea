//! Orders every use of a buffer: on its home stream, and on the streams that visit it.
//!
//! A visitor first waits for the home stream, and leaves an event behind. The home stream waits for
//! that event only when a later use conflicts with it, so readers run side by side. Once it has
//! waited for them all, the end of the home stream is the end of every use.
//!
//! In a capture of ours nothing runs, so a use only orders itself among those of the same capture, and has the
//! graph hold the buffer. Each launch then orders itself as one use.

use std::{
    sync::{Arc, OnceLock, Weak, atomic::Ordering},
    thread,
};

use cudarc::driver::{CudaStream, SyncOnDrop};

use super::{
    Access, Capture, Home, Mark,
    ledger::Key,
    lock,
    uses::{Guest, Place, UseEnd, Uses},
};
use crate::{
    error::{Error, Result},
    sys::{
        driver,
        driver::stream::{Event, GuardEvent, Launch, StreamRef, waiting_guard},
    },
};

const NO_GUARD: SyncOnDrop<'static> = SyncOnDrop::Sync(None);
const CANNOT_JOIN: &str = "a use on a stream that cannot join the capture";

/// Puts the later work of `stream` after that of `capturing`, in its capture. A capture of ours takes only the
/// streams that [`Capture::claim`] has drawn in, since it must join them all back.
fn join(stream: StreamRef<'_>, capturing: StreamRef<'_>, operation: &'static str) -> Result<()> {
    if Capture::of(capturing)?.is_some() && Capture::claim(stream)?.is_none() {
        return Err(Error::Capturing { operation });
    }
    stream.join_capture_of(capturing, operation)
}

/// What has to follow a use, once it is queued.
enum Ending<'a> {
    Nothing,
    Record(&'a GuardEvent),
    /// No event can be had for it.
    Unmarked,
}

/// Its callers keep to Rust's rule: no guard of a conflicting use is alive, unless they have called
/// [`Self::split`].
pub(crate) struct Timeline {
    home: Home,
    /// A buffer that only its home uses never needs them.
    uses: OnceLock<Arc<Uses>>,
}

impl Timeline {
    /// A buffer with no use yet.
    pub(crate) fn new(home: Home) -> Self {
        Self { home, uses: OnceLock::new() }
    }

    /// A buffer that is made in a capture, whose graph may write its memory at every launch.
    pub(crate) fn made_in(capture: &Arc<Capture>, home: Home) -> Self {
        let this = Self::new(home);
        this.uses().state().made_in = Arc::downgrade(capture);
        capture.hold(this.uses(), Access::Write);
        capture.note_stream(&this.home);
        this
    }

    pub(crate) fn home(&self) -> &Home {
        &self.home
    }

    /// Whether a graph or a capture has the buffer's address.
    pub(crate) fn is_held(&self) -> bool {
        self.uses.get().is_some_and(|uses| Arc::strong_count(uses) > 1)
    }

    /// Allows several writers at once, until the next [`Self::exclusive`].
    pub(crate) fn split(&self) {
        self.uses().is_split.store(true, Ordering::Relaxed);
    }

    /// Makes use of the proof that no view or guard is alive.
    pub(crate) fn exclusive(&mut self) -> &mut Self {
        if let Some(uses) = self.uses.get_mut() {
            uses.is_split.store(false, Ordering::Relaxed);
            Arc::get_mut(uses).map(Uses::forget_visitors);
        }
        self
    }

    /// Prepares the home stream for work of the crate's own, which must not land in another thread's graph.
    pub(crate) fn begin(&self, access: Access) -> Result<()> {
        self.home.refuse_others_capture("a call on a buffer")?;
        self.begin_as_named(access)
    }

    /// Prepares the home stream for work that the program has chosen to queue on it.
    pub(crate) fn begin_as_named(&self, access: Access) -> Result<()> {
        // Nothing below need enter a context, and the caller goes on to call cudarc.
        driver::refuse_inherited()?;
        self.refuse_unreachable_in_capture()?;
        if let Some(capture) = Capture::claim(self.home.get())? {
            capture.note_stream(&self.home);
            return self.begin_in(&capture, self.home.get(), access);
        }
        self.home.record_drops_if_wanted();
        self.settle(access)?;
        if self.home.is_out_of_reach() {
            // The work goes to this thread's stream, which the home's thread has no name for either.
            self.uses().enlist(self.home.context(), Guest::Untracked, 0, access)?;
        }
        self.uses.get().inspect(|uses| uses.touch());
        self.refuse_if_captured()
    }

    /// Orders a launch, on any stream, as one use.
    #[inline]
    pub(crate) fn begin_launch<'a>(&'a self, launch: &mut Launch<'a>, access: Access) -> Result<()> {
        let stream = launch.stream();
        if self.is_home(stream) {
            return self.begin_as_named(access);
        }
        match self.visit(stream, access, true)? {
            Ending::Nothing => {}
            Ending::Record(end) => launch.record_after(end),
            // The next conflicting use waits for all of the stream's context.
            Ending::Unmarked => StreamRef::with(stream, |guest| {
                self.uses().enlist(guest.context(), Guest::Untracked, 0, access).map(drop)
            })?,
        }
        Ok(())
    }

    /// Has `capture` hold the buffer, which its work writes through another timeline.
    pub(crate) fn hold_in(&self, capture: &Capture) {
        capture.hold(self.uses(), Access::Write);
    }

    pub(crate) fn is_home(&self, stream: &CudaStream) -> bool {
        stream == &**self.home.cudarc()
    }

    /// Puts the home's later work after that of `source` so far. Says whether that is in a capture.
    pub(crate) fn follow(&self, source: StreamRef<'_>) -> Result<bool> {
        let (home, is_captured) = (self.home.get(), source.is_capturing()?);
        if is_captured {
            join(home, source, CANNOT_JOIN)?;
        } else {
            home.refuse_capture(CANNOT_JOIN)?;
            home.follow(source)?;
        }
        Ok(is_captured)
    }

    /// Prepares any stream for work that the caller queues before the guard drops.
    pub(crate) fn begin_on<'a>(&'a self, stream: &'a CudaStream, access: Access) -> Result<SyncOnDrop<'a>> {
        if self.is_home(stream) && !self.home.is_out_of_reach() {
            return self.begin_as_named(access).map(|()| NO_GUARD);
        }
        Ok(match self.visit(stream, access, GuardEvent::works_on(stream))? {
            Ending::Nothing => NO_GUARD,
            Ending::Record(end) => end.guard(stream),
            Ending::Unmarked => waiting_guard(stream)?,
        })
    }

    /// Notes that any stream of `context` may write the buffer from now until it is dropped. The caller makes no
    /// other use of it.
    #[cfg(feature = "dlpack")]
    pub(crate) fn open_to(&mut self, context: &driver::Context) -> Result<()> {
        self.uses().enlist(context, Guest::Untracked, 0, Access::Write).map(drop)
    }

    /// Blocks until the CPU, or work on a stream of this crate's own, may have this access.
    pub(crate) fn wait(&self, access: Access, operation: &'static str) -> Result<()> {
        self.admit_cpu(operation)?;
        if let Some(event) = self.completion() {
            return event.get().synchronize();
        }
        self.settle(access)?;
        self.home.record_drops();
        self.home.get().synchronize()
    }

    /// Refuses the CPU during a capture, and after a use that could not be ordered and so did nothing.
    pub(crate) fn admit_cpu(&self, operation: &'static str) -> Result<()> {
        self.home.refuse_capture(operation)?;
        let pending = driver::take_refusal(self.home.cudarc());
        if self.take_missed_write() { Err(driver::refusal()) } else { pending }
    }

    pub(crate) fn take_missed_write(&self) -> bool {
        self.uses.get().is_some_and(|uses| uses.has_missed_a_write.swap(false, Ordering::Relaxed))
    }

    /// Has the next [`Self::admit_cpu`] fail. Any thread's call of cudarc's can take the error that was left there.
    pub(crate) fn note_missed_write(&self) {
        if !driver::is_inherited() {
            self.uses().has_missed_a_write.store(true, Ordering::Relaxed);
        }
    }

    /// Never blocks.
    pub(crate) fn is_ready(&self) -> Result<bool> {
        self.home.refuse_capture("`is_ready`")?;
        if let Some(event) = self.completion() {
            return event.get().has_passed();
        }
        if self.home.is_out_of_reach() {
            return Err(Error::PerThreadStream);
        }
        Ok(self.uses.get().map_or(Ok(true), |uses| uses.have_passed())? && self.home.get().is_idle()?)
    }

    /// An event that passes when every use so far is done. Until the next use, waits look at nothing else.
    pub(crate) fn complete(&mut self, operation: &'static str) -> Result<Arc<Event>> {
        self.admit_cpu(operation)?;
        if let Some(event) = self.completion() {
            return Ok(event);
        }
        self.settle(Access::Write)?;
        self.home.record_drops();
        let event = Arc::new(Event::for_sleepers(self.home.context())?);
        self.home.get().record(&event)?;
        self.uses().state().completion = Some(event.clone());
        Ok(event)
    }

    /// Says whether the CPU may be holding a reference to the elements. No graph is launched while it may.
    pub(crate) fn set_shown(&mut self, is_shown: bool) {
        self.set_place(if is_shown { Place::Shown } else { Place::Gpu });
    }

    /// Says that the memory is the CPU's for good, so that no graph that holds it is launched again.
    pub(crate) fn set_returned(&mut self) {
        self.set_place(Place::Returned);
    }

    /// Puts all uses on `next` after those so far. A failure leaves the home as it was.
    pub(crate) fn move_to(&mut self, next: Home) -> Result<()> {
        const OPERATION: &str = "`move_to`";
        self.refuse_unreachable_in_capture()?;
        let (from, to) = (self.home.get(), next.get());
        if let Some(capture) = Capture::claim(from)?.filter(|_| !self.home.is_out_of_reach()) {
            join(to, from, OPERATION)?;
            // The streams meet for real only as the capture ends, so the memory must not be freed before that.
            capture.hold(self.uses(), Access::Read);
            [&self.home, &next].into_iter().for_each(|stream| capture.note_stream(stream));
        } else {
            let is_captured = Capture::claim(to)?.is_some();
            if !is_captured {
                to.refuse_capture(OPERATION)?;
            }
            from.refuse_capture(OPERATION)?;
            self.settle(Access::Write)?;
            self.home.record_drops();
            if is_captured {
                self.uses().note_away(&self.home, Arc::new(from.mark()?), Access::Write);
            } else {
                to.follow(from)?;
                next.record_drops();
            }
        }
        if let Some(uses) = self.uses.get() {
            uses.state().home = next.clone();
        }
        self.home = next;
        Ok(())
    }

    /// If the buffer was made in a capture that is still going on, and only its home has used it there, takes the
    /// graph's hold off it. Its memory may then serve later work of that stream in the same capture.
    pub(crate) fn leave_capture<T>(&self, reuse: impl FnOnce(&Capture) -> T) -> Option<T> {
        let uses = self.uses.get()?;
        let capture = uses.state().made_in.upgrade()?;
        capture.release(uses, reuse)
    }

    /// The fence that [`Self::end`] would give at once, if only the home has used the buffer.
    pub(crate) fn end_of_lone_home(&self) -> Option<Arc<Mark>> {
        self.uses.get().is_none().then(|| self.home.fence())
    }

    /// Calls `free` with a fence after every use, now or when the last graph that holds the buffer has gone. It
    /// calls nothing on any stream.
    pub(crate) fn end(self, free: impl FnOnce(Arc<Mark>) + Send + 'static) {
        self.uses().state().free = Some(Box::new(free));
    }

    fn uses(&self) -> &Arc<Uses> {
        self.uses.get_or_init(|| Arc::new(Uses::new(self.home.clone())))
    }

    fn completion(&self) -> Option<Arc<Event>> {
        self.uses.get()?.state().completion.clone()
    }

    fn set_place(&mut self, place: Place) {
        if let Some(uses) = self.uses.get().filter(|_| !driver::is_inherited()) {
            let mut state = uses.state();
            // The memory may be gone even if the return then fails.
            if state.place != Place::Returned {
                state.place = place;
            }
        }
    }

    /// Puts this thread's later work on the home after the uses that conflict with `access`.
    fn settle(&self, access: Access) -> Result<()> {
        if self.home.is_out_of_reach() {
            self.refuse_unreachable_in_capture()?;
            self.home.context().synchronize()?;
        }
        self.uses.get().map_or(Ok(()), |uses| uses.settle(&self.home, access))
    }

    /// Only a wait for the whole context follows another thread's per-thread stream, and no capture allows that.
    fn refuse_unreachable_in_capture(&self) -> Result<()> {
        let is_unreachable = self.home.is_out_of_reach() && Capture::on_this_thread().is_some();
        if is_unreachable { Err(Error::PerThreadStream) } else { Ok(()) }
    }

    /// Work that ran now would overtake what this thread has captured with the buffer.
    #[inline]
    fn refuse_if_captured(&self) -> Result<()> {
        match (self.uses.get(), Capture::on_this_thread()) {
            (Some(uses), Some(capture)) if capture.holds(uses) => {
                Err(Error::Capturing { operation: CANNOT_JOIN })
            }
            _ => Ok(()),
        }
    }

    fn begin_in(&self, capture: &Capture, stream: StreamRef<'_>, access: Access) -> Result<()> {
        let uses = self.uses();
        uses.touch();
        capture.hold(uses, access);
        capture.follow_untracked(uses, stream, access)?;
        uses.settle_in(capture.id(), stream, access)
    }

    /// Prepares a stream other than the home. `can_record` says whether cudarc will record an event after the use.
    fn visit(&self, stream: &CudaStream, access: Access, can_record: bool) -> Result<Ending<'_>> {
        driver::refuse_inherited()?;
        StreamRef::with(stream, |guest| {
            if let Some(capture) = Capture::claim(guest)? {
                let is_askable = !self.home.is_out_of_reach() && !self.home.get().is_default();
                // A home in another thread's capture has nothing to do with this one.
                let is_apart =
                    || Capture::of(self.home.get()).map(|it| it.is_some_and(|it| it.id() != capture.id()));
                if is_askable && self.home.get().is_capturing()? && !is_apart()? {
                    join(guest, self.home.get(), CANNOT_JOIN)?;
                    capture.note_stream(&self.home);
                }
                return self.visit_in(&capture, guest, access, can_record);
            }
            let Some(earlier) = self.earlier_work(access)? else {
                join(guest, self.home.get(), CANNOT_JOIN)?;
                // The home waits for earlier visitors on the CPU, which orders the guest too.
                return self.begin_as_named(access).map(|()| Ending::Nothing);
            };
            self.refuse_if_captured()?;
            self.uses().touch();
            if guest.is_capturing()? {
                // A capture cannot follow a running stream, and nothing of it runs until its graph is launched.
                return earlier.iter().try_for_each(UseEnd::wait).map(|()| Ending::Nothing);
            }
            earlier.iter().try_for_each(|end| end.hold_back(guest))?;
            if can_record
                && let Some(UseEnd::Guard(end)) =
                    self.uses().enlist(guest.context(), Guest::Running(guest.unique_id()?), 0, access)?
            {
                return Ok(Ending::Record(end));
            }
            Ok(Ending::Unmarked)
        })
    }

    /// What a use on another stream must follow. `None` if the home is in a capture, unless that is one of ours on
    /// another thread.
    fn earlier_work(&self, access: Access) -> Result<Option<Vec<UseEnd>>> {
        if self.home.is_out_of_reach() {
            return self.settle(access).map(|()| Some(Vec::new()));
        }
        self.home.record_drops_if_wanted();
        // Held so that no capture of ours begins on the home between the look at it and the calls on it.
        let calling = lock(&self.home.ledger.calling);
        // Listed before the look, since the home can be told of these uses as soon as the capture has ended.
        let others = calling.as_ref().filter(|it| it.thread != thread::current().id());
        let before_capture =
            others.map(|it| self.uses().ends(access).chain([it.earlier_work.clone()]).collect());
        let home = self.home.get();
        if !home.is_default() && home.is_capturing()? {
            return Ok(before_capture);
        }
        self.settle(access)?;
        Ok(Some(vec![UseEnd::Event(Arc::new(home.mark()?))]))
    }

    fn visit_in(
        &self,
        capture: &Capture,
        guest: StreamRef<'_>,
        access: Access,
        can_record: bool,
    ) -> Result<Ending<'_>> {
        self.uses().state().made_in = Weak::new();
        self.begin_in(capture, guest, access)?;
        if !can_record {
            capture.note_untracked(self.uses(), guest, access);
            return Ok(Ending::Nothing);
        }
        let end =
            self.uses().enlist(guest.context(), Guest::Captured(Key::of(guest)), capture.id(), access)?;
        let Some(UseEnd::Guard(event)) = end else { return Ok(Ending::Nothing) };
        capture.note_visit(event);
        Ok(Ending::Record(event))
    }
}

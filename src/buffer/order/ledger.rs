//! What dropped buffers leave for the next call on their stream.
//!
//! A drop calls nothing on the stream. It joins the ledger's open [`Mark`], and leaves as debts the uses on other
//! streams that the home had yet to wait for. A later call that the user makes on that stream pays the debts, by
//! making the stream wait for them, and records one event for all the drops since the last.

use std::{
    cell::RefCell,
    collections::HashMap,
    mem, ptr,
    sync::{
        Arc, Mutex, MutexGuard, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    thread::{self, ThreadId},
};

use cudarc::driver::CudaStream;

use super::{Capture, Mark, lock, uses::UseEnd};
use crate::{
    alloc::pool::Fence,
    error::{Error, Result},
    sys::{
        driver,
        driver::{
            Context,
            stream::{Stream, StreamRef},
        },
        os::PerProcess,
    },
};

/// Names a stream for as long as it is alive, with no driver call.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    context: usize,
    stream: usize,
    /// Whose per-thread stream it is.
    thread: Option<ThreadId>,
}

impl Key {
    pub(super) fn of(stream: StreamRef<'_>) -> Self {
        Self {
            context: stream.context().cudarc().cu_ctx().addr(),
            stream: stream.handle(),
            thread: stream.is_per_thread().then(|| thread::current().id()),
        }
    }
}

static LEDGERS: PerProcess<Mutex<HashMap<Key, Weak<Ledger>, hashbrown::DefaultHashBuilder>>> =
    PerProcess::new();

/// There is one for each stream that has a buffer or a waiting block, whatever their pools.
pub(super) struct Ledger {
    pub(super) id: u64,
    key: Key,
    pub(super) stream: Stream,
    /// Never held across a driver call, so a drop does not wait for it.
    open: Mutex<Open>,
    /// Set with `open` held. It is cleared only once the stream has been made to wait.
    has_debts: AtomicBool,
    /// Someone has looked for the memory behind the open mark.
    pub(super) is_wanted: AtomicBool,
    /// Held while debts are paid, an event is recorded for another stream or for a mark, or the stream begins, joins or
    /// ends a capture of ours.
    pub(super) calling: Mutex<Option<Capturing>>,
}

/// The stream is in a capture of ours.
pub(super) struct Capturing {
    pub(super) thread: ThreadId,
    /// The end of its work from before, which other threads wait for in the place of the stream.
    pub(super) earlier_work: UseEnd,
}

#[derive(Default)]
struct Open {
    /// It dies, and needs no event, if the stream takes all its blocks again.
    mark: Weak<Mark>,
    debts: Vec<UseEnd>,
}

/// Proof that the caller holds [`Ledger::calling`].
pub(super) type Calling<'a> = MutexGuard<'a, Option<Capturing>>;

impl Ledger {
    fn of(stream: &Stream) -> Arc<Self> {
        thread_local! {
            /// Keeps threads that have a stream each from meeting at the lock of all ledgers.
            static LATEST: RefCell<Weak<Ledger>> = const { RefCell::new(Weak::new()) };
        }
        let key = Key::of(stream.get());
        let latest = LATEST.try_with(|latest| latest.borrow().upgrade()).ok().flatten();
        latest.filter(|latest| latest.key == key).unwrap_or_else(|| {
            let ledger = Self::find_or_make(key, stream);
            let _ = LATEST.try_with(|latest| latest.replace(Arc::downgrade(&ledger)));
            ledger
        })
    }

    fn find_or_make(key: Key, stream: &Stream) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let mut ledgers = lock(LEDGERS.get());
        let known = ledgers.entry(key).or_default();
        known.upgrade().unwrap_or_else(|| {
            let ledger = Arc::new(Self {
                id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
                key,
                stream: stream.clone(),
                open: Mutex::default(),
                has_debts: AtomicBool::new(false),
                is_wanted: AtomicBool::new(false),
                calling: Mutex::new(None),
            });
            *known = Arc::downgrade(&ledger);
            ledger
        })
    }

    /// Whether it is the per-thread stream of another thread, which this one has no name for.
    pub(super) fn is_out_of_reach(&self) -> bool {
        self.key.thread.is_some_and(|owner| owner != thread::current().id())
    }

    /// Whether no capture can begin on the stream: it is the default stream, or the program has let go of it.
    pub(super) fn cannot_capture(&self) -> bool {
        let shares = self.stream.cudarc();
        let is_abandoned = Arc::weak_count(shares) == 0 && Arc::strong_count(shares) == 1;
        self.stream.get().is_default() || (is_abandoned && self.key.thread.is_none())
    }

    /// Whether paying the debts could spoil a capture, or block the CPU.
    pub(super) fn owes_a_wait_for_a_context(&self) -> bool {
        lock(&self.open).debts.iter().any(|debt| matches!(debt, UseEnd::Context(_)))
    }

    /// Has later drops join another mark. Those that joined this one had queued all their work before.
    pub(super) fn close(&self, mark: &Mark) {
        let mut open = lock(&self.open);
        if ptr::eq(open.mark.as_ptr(), mark) {
            open.mark = Weak::new();
        }
    }

    /// Calls `pay` with every debt so far. Those that it fails on stay.
    pub(super) fn pay_debts(&self, _: &Calling<'_>, pay: impl Fn(&UseEnd) -> Result<()>) -> Result<()> {
        let mut debts = mem::take(&mut lock(&self.open).debts);
        let mut outcome = Ok(());
        debts.retain(|debt| pay(debt).map_err(|error| outcome = Err(error)).is_err());
        let mut open = lock(&self.open);
        open.debts.append(&mut debts);
        self.has_debts.store(!open.debts.is_empty(), Ordering::Release);
        outcome
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        let mut ledgers = lock(LEDGERS.get());
        // Another thread may have made the stream a new ledger already.
        if ledgers.get(&self.key).is_some_and(|known| ptr::eq(known.as_ptr(), self)) {
            ledgers.remove(&self.key);
        }
    }
}

/// A stream that buffers live on, with its ledger.
#[derive(Clone)]
pub(crate) struct Home {
    stream: Stream,
    pub(super) ledger: Arc<Ledger>,
}

impl Home {
    pub(crate) fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        driver::refuse_inherited()?;
        let stream = Stream::new(stream);
        Ok(Self { ledger: Ledger::of(&stream), stream })
    }

    /// The stream as a home, if it is one already.
    pub(super) fn known(stream: StreamRef<'_>) -> Option<Self> {
        let ledger = lock(LEDGERS.get()).get(&Key::of(stream))?.upgrade()?;
        Some(Self { stream: ledger.stream.clone(), ledger })
    }

    /// Has `enter` put the stream into a capture of this thread's, while no other thread calls anything on it.
    pub(super) fn enter_capture<T>(&self, enter: impl FnOnce() -> Result<T>) -> Result<T> {
        // The memory of a warm-up can then return while the capture goes on, and serve it.
        self.record_drops();
        let mut calling = lock(&self.ledger.calling);
        let earlier_work = UseEnd::Event(Arc::new(self.get().mark()?));
        enter().inspect(|_| *calling = Some(Capturing { thread: thread::current().id(), earlier_work }))
    }

    /// Refuses it while it is in a capture of ours that another thread has begun.
    #[inline]
    pub(crate) fn refuse_others_capture(&self, operation: &'static str) -> Result<()> {
        let is_others = Capture::of(self.get())?.is_some_and(|capture| !capture.is_of_this_thread());
        if is_others { Err(Error::Capturing { operation }) } else { Ok(()) }
    }

    /// For calls that cannot be captured. In a capture of this thread's the stream would join it.
    pub(crate) fn refuse_capture(&self, operation: &'static str) -> Result<()> {
        self.get().refuse_capture(operation)?;
        Capture::on_this_thread().map_or(Ok(()), |_| Err(Error::Capturing { operation }))
    }

    pub(crate) fn cudarc(&self) -> &Arc<CudaStream> {
        self.stream.cudarc()
    }

    pub(crate) fn context(&self) -> &Context {
        self.stream.context()
    }

    pub(crate) fn get(&self) -> StreamRef<'_> {
        self.stream.get()
    }

    /// The number that the stream's fences give.
    pub(crate) fn id(&self) -> u64 {
        self.ledger.id
    }

    /// Whether it is another thread's per-thread stream. [`Self::get`] then gives this thread's instead.
    pub(crate) fn is_out_of_reach(&self) -> bool {
        self.ledger.is_out_of_reach()
    }

    /// A fence after the stream's work so far. It makes no driver call.
    pub(crate) fn fence(&self) -> Arc<Mark> {
        self.fence_after([])
    }

    pub(super) fn fence_after(&self, debts: impl IntoIterator<Item = UseEnd>) -> Arc<Mark> {
        let mut open = lock(&self.ledger.open);
        open.debts.extend(debts);
        if !open.debts.is_empty() {
            self.ledger.has_debts.store(true, Ordering::Release);
        }
        open.mark.upgrade().unwrap_or_else(|| {
            let mark = Arc::new(Mark::new(self.ledger.clone()));
            open.mark = Arc::downgrade(&mark);
            mark
        })
    }

    /// Puts the stream's later work after every use of the buffers that have been dropped from it.
    pub(crate) fn pay_debts(&self) -> Result<()> {
        if !self.ledger.has_debts.load(Ordering::Acquire) {
            return Ok(());
        }
        self.ledger.pay_debts(&lock(&self.ledger.calling), |debt| debt.hold_back(self.get()))
    }

    /// Gives the drops so far their event. Only a call that the user makes on this stream may do so.
    pub(crate) fn record_drops(&self) {
        let open = lock(&self.ledger.open).mark.upgrade();
        let could_spoil = || Capture::is_any_active() && self.ledger.owes_a_wait_for_a_context();
        if let Some(mark) = open.filter(|_| !self.is_out_of_reach() && !could_spoil()) {
            // The pool meets any failure again when it needs the blocks, and reports it then.
            let _ = mark.record();
        }
    }

    /// [`Self::record_drops`] for calls that are too quick to pay for an event that nobody needs.
    #[inline]
    pub(crate) fn record_drops_if_wanted(&self) {
        if self.ledger.is_wanted.load(Ordering::Relaxed) && !self.is_out_of_reach() {
            self.ledger.is_wanted.store(false, Ordering::Relaxed);
            self.record_drops();
        }
    }
}

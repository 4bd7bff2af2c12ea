//! A capture that was begun through this crate, and what it gathers for its graph.
//!
//! A call learns of its buffers one at a time. If a later one drew the stream into the capture, the earlier ones
//! would be captured too, but not held. So on the capturing thread, a stream joins at its first buffer.

use std::{
    any::Any,
    collections::HashMap,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
    thread::{self, ThreadId},
};

use super::{Access, Home, Replayable, lock, replay::Hold, uses::Uses};
use crate::{
    error::{Error, Result},
    sys::{
        driver::{
            CaptureNotice,
            stream::{GuardEvent, StreamRef},
        },
        os::PerProcess,
    },
};

/// The captures that are going on.
static ACTIVE: PerProcess<Mutex<Vec<Arc<Capture>>>> = PerProcess::new();
/// Their number, which spares all other programs a driver call at every use of a buffer.
static ACTIVE_COUNT: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct Capture {
    /// The driver's number for it.
    id: u64,
    origin: Home,
    thread: ThreadId,
    /// `None` once it has ended.
    gathered: Mutex<Option<Gathered>>,
    /// The memory of the buffers that were made and dropped in it.
    spares: OnceLock<Box<dyn Any + Send + Sync>>,
}

#[derive(Default)]
struct Gathered {
    /// By the address of their `Uses`.
    holds: HashMap<usize, Hold>,
    /// The homes that have joined it, by their numbers.
    streams: HashMap<u64, Home>,
    /// The ends of other streams' visits, by their addresses.
    visits: HashMap<usize, Arc<GuardEvent>>,
    /// The visits that left no event, by the address of the buffer's `Uses` and the stream's number.
    untracked: HashMap<usize, HashMap<u64, Access>>,
    /// Shares in the kernel heaps that it uses.
    kept: Vec<Arc<()>>,
    notice: Option<CaptureNotice>,
    /// Why the graph would be wrong.
    fault: Option<Error>,
}

impl Capture {
    pub(crate) fn begin(origin: Home) -> Result<Arc<Self>> {
        const OPERATION: &str = "`Graph::capture`";
        let stream = origin.get();
        if stream.is_default() {
            return Err(Error::Unsupported {
                operation: OPERATION,
                feature: "a stream other than the default",
            });
        }
        origin.refuse_capture(OPERATION)?;
        let notice = Some(CaptureNotice::new(origin.context()));
        let id = origin.enter_capture(|| {
            stream.begin_capture()?;
            let id = stream.capture_id().and_then(|id| id.ok_or(Error::Capturing { operation: OPERATION }));
            id.inspect_err(|_| drop(stream.end_capture()))
        })?;
        let capture = Arc::new(Self {
            id,
            origin,
            thread: thread::current().id(),
            gathered: Mutex::new(Some(Gathered { notice, ..Gathered::default() })),
            spares: OnceLock::new(),
        });
        lock(ACTIVE.get()).push(capture.clone());
        ACTIVE_COUNT.fetch_add(1, Ordering::SeqCst);
        Ok(capture)
    }

    #[inline]
    pub(super) fn is_any_active() -> bool {
        ACTIVE_COUNT.load(Ordering::SeqCst) != 0
    }

    /// The capture that `stream` is in, if it is one of ours and not spoilt.
    #[inline]
    pub(crate) fn of(stream: StreamRef<'_>) -> Result<Option<Arc<Self>>> {
        if !Self::is_any_active() {
            return Ok(None);
        }
        let find = |id| lock(ACTIVE.get()).iter().find(|capture| capture.id == id).cloned();
        Ok(stream.capture_id()?.and_then(find))
    }

    /// The capture that this thread has begun and not ended.
    #[inline]
    pub(crate) fn on_this_thread() -> Option<Arc<Self>> {
        if !Self::is_any_active() {
            return None;
        }
        lock(ACTIVE.get()).iter().find(|capture| capture.is_of_this_thread()).cloned()
    }

    /// [`Self::of`] for a stream that is about to use a buffer. It first joins this thread's capture, if it can.
    #[inline]
    pub(crate) fn claim(stream: StreamRef<'_>) -> Result<Option<Arc<Self>>> {
        if let Some(capture) = Self::on_this_thread() {
            capture.draw_in(stream)?;
        }
        Self::of(stream)
    }

    fn draw_in(&self, stream: StreamRef<'_>) -> Result<()> {
        if stream.is_default() || stream.context() != self.origin.context() || stream.is_capturing()? {
            return Ok(());
        }
        let Some(home) = Home::known(stream) else { return stream.follow(self.origin.get()) };
        home.enter_capture(|| stream.follow(self.origin.get()))?;
        self.note_stream(&home);
        Ok(())
    }

    pub(super) fn is_of_this_thread(&self) -> bool {
        self.thread == thread::current().id()
    }

    pub(super) fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn origin(&self) -> &Home {
        &self.origin
    }

    /// The graph's spare memory, made on first use. There is only one type of it.
    pub(crate) fn spares<S: Any + Send + Sync>(&self, make: impl FnOnce() -> S) -> &S {
        self.spares.get_or_init(|| Box::new(make())).downcast_ref().expect("a capture has one type of spares")
    }

    pub(super) fn hold(&self, uses: &Arc<Uses>, access: Access) {
        self.gather(|gathered| {
            let hold = gathered.holds.entry(Arc::as_ptr(uses).addr());
            let hold = hold.or_insert_with(|| Hold { uses: uses.clone(), access });
            hold.access = hold.access.max(access);
        });
    }

    /// Has the graph keep a share in something that is not a buffer.
    pub(crate) fn keep(&self, share: &Arc<()>) {
        self.gather(|Gathered { kept, .. }| {
            if !kept.iter().any(|known| Arc::ptr_eq(known, share)) {
                kept.push(share.clone());
            }
        });
    }

    pub(super) fn holds(&self, uses: &Arc<Uses>) -> bool {
        self.gather(|gathered| gathered.holds.contains_key(&Arc::as_ptr(uses).addr())).unwrap_or(false)
    }

    /// Takes the hold off a buffer and runs `then`, unless the capture has ended.
    pub(super) fn release<T>(&self, uses: &Arc<Uses>, then: impl FnOnce(&Self) -> T) -> Option<T> {
        self.gather(|gathered| {
            gathered.holds.remove(&Arc::as_ptr(uses).addr());
            then(self)
        })
    }

    pub(super) fn note_stream(&self, stream: &Home) {
        if stream.id() != self.origin.id() {
            self.gather(|gathered| _ = gathered.streams.entry(stream.id()).or_insert_with(|| stream.clone()));
        }
    }

    pub(super) fn note_visit(&self, end: &Arc<GuardEvent>) {
        self.gather(|gathered| gathered.visits.insert(Arc::as_ptr(end).addr(), end.clone()));
    }

    /// Notes a visit whose guard can record nothing. Its stream's end must then stand in for the visit's, and we can
    /// keep only a stream that is some buffer's home.
    pub(super) fn note_untracked(&self, uses: &Arc<Uses>, guest: StreamRef<'_>, access: Access) {
        let Some(guest) = Home::known(guest) else {
            let operation = "a captured use on a stream that is no buffer's home";
            let fault = Error::Unsupported { operation, feature: "cudarc's event tracking" };
            return self.gather(|gathered| gathered.fault = Some(fault)).unwrap_or_default();
        };
        self.note_stream(&guest);
        self.gather(|gathered| {
            let visits = gathered.untracked.entry(Arc::as_ptr(uses).addr()).or_default();
            let strongest = visits.entry(guest.id()).or_insert(access);
            *strongest = access.max(*strongest);
        });
    }

    /// Puts the later work of `stream` after the untracked visits that conflict with `access`.
    pub(super) fn follow_untracked(
        &self,
        uses: &Arc<Uses>,
        stream: StreamRef<'_>,
        access: Access,
    ) -> Result<()> {
        let guests = self.gather(|Gathered { untracked, streams, .. }| {
            let visits = untracked.get(&Arc::as_ptr(uses).addr()).into_iter().flatten();
            let conflicting = visits.filter(|&(_, &earlier)| earlier.max(access) == Access::Write);
            conflicting.map(|(id, _)| streams.get(id).unwrap_or(&self.origin).clone()).collect::<Vec<_>>()
        });
        let mut others = guests.iter().flatten().filter(|guest| guest.get().handle() != stream.handle());
        others.try_for_each(|guest| stream.follow(guest.get()))
    }

    /// Joins the other streams back and ends the capture, whatever fails. It must be called once, on the thread
    /// that began it.
    pub(crate) fn end(self: Arc<Self>) -> Result<Replayable> {
        let Gathered { holds, streams, visits, kept, notice, fault, .. } =
            lock(&self.gathered).take().unwrap_or_default();
        let origin = self.origin.get();
        let others = || streams.values().filter(|other| !other.is_out_of_reach()).map(Home::get);
        // A join fails only in a spoilt capture, which the next call reports.
        let _ = visits.values().try_for_each(|end| origin.wait_for(end.get()));
        let _ = others().try_for_each(|other| origin.follow(other));
        let mut calling = lock(&self.origin.ledger.calling);
        let executable = origin.end_capture();
        *calling = None;
        drop(calling);
        notice.into_iter().for_each(|notice| notice.end(executable.is_ok()));
        for other in streams.values() {
            // Another thread's capture may have taken the stream already.
            lock(&other.ledger.calling).take_if(|capturing| capturing.thread == self.thread);
        }
        lock(ACTIVE.get()).retain(|capture| capture.id != self.id);
        ACTIVE_COUNT.fetch_sub(1, Ordering::SeqCst);

        // A buffer that changed its home in the capture did so for the graph alone. This does it for real.
        let met = others().try_for_each(|other| origin.follow(other));
        let met = met.and_then(|()| others().try_for_each(|other| other.follow(origin)));
        let executable = fault.map_or(executable, Err).and_then(|executable| met.map(|()| executable))?;
        Ok(Replayable { executable, holds: holds.into_values().collect(), _kept: kept, capture: self })
    }

    fn gather<T>(&self, action: impl FnOnce(&mut Gathered) -> T) -> Option<T> {
        lock(&self.gathered).as_mut().map(action)
    }
}

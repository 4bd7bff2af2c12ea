//! Orders every use of a buffer: on its home stream, and on the streams that visit it.
//!
//! A visitor first waits for the home stream, and leaves an event behind. The home stream waits for
//! that event only when a later use conflicts with it, so readers run side by side. Once it has
//! waited for them all, the end of the home stream is the end of every use.

use std::{
    iter,
    sync::{
        OnceLock,
        atomic::{AtomicU8, Ordering},
    },
};

use cudarc::driver::{CudaStream, SyncOnDrop};

use crate::{
    driver::{
        self, Context,
        stream::{Event, GuardEvent, Stream, StreamRef},
    },
    error::{Error, Result},
};

/// Streams that get an event each. For any more the CPU waits, so a write forgets them from half of it.
const MAX_VISITORS: usize = 64;

const NO_GUARD: SyncOnDrop<'static> = SyncOnDrop::Sync(None);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Access {
    Read = 1,
    Write = 2,
}

#[derive(Debug)]
struct Visitor {
    context: Context,
    /// `None` stands for any stream of the context, where cudarc's guards could not be trusted.
    stream: Option<u64>,
    /// Without one, the whole context is waited for.
    event: Option<GuardEvent>,
    /// The strongest [`Access`] that the home stream has yet to wait for, or 0.
    pending: AtomicU8,
    next: Link,
}

/// The list only grows behind `&self`, so a guard can borrow an event from it.
type Link = OnceLock<Box<Visitor>>;

#[derive(Debug)]
pub(crate) struct Timeline {
    home: Stream,
    /// Names the home stream to the pool, for reuse in stream order.
    reuse_id: Option<u64>,
    visitors: Link,
}

impl Timeline {
    /// A buffer with no use yet, in memory that belongs to `owner`.
    pub(crate) fn new(home: Stream, owner: &Context, operation: &'static str) -> Result<Self> {
        driver::refuse_inherited()?;
        if home.get().is_per_thread() {
            return Err(Error::PerThreadStream);
        }
        home.get().refuse_capture(operation)?;
        // CUDA does not say that the default streams of two contexts have different numbers.
        let reuse_id = (home.context() == owner).then(|| home.get().unique_id()).transpose()?;
        Ok(Self { home, reuse_id, visitors: Link::new() })
    }

    pub(crate) fn home(&self) -> &Stream {
        &self.home
    }

    pub(crate) fn reuse_id(&self) -> Option<u64> {
        self.reuse_id
    }

    /// Prepares the home stream to write. `&mut` proves that every guard has recorded its event.
    pub(crate) fn before_write(&mut self) -> Result<()> {
        // With no visitor nothing below enters a context, and the caller goes on to call cudarc.
        driver::refuse_inherited()?;
        self.await_visitors(Access::Read)?;
        if self.visitors().count() >= MAX_VISITORS / 2 {
            self.visitors.take();
        }
        Ok(())
    }

    /// Prepares the home stream to read, where cudarc takes no error. One means that the context is
    /// dead, which fails the caller's work too.
    pub(crate) fn read_at_home(&self) {
        let _ = self.await_visitors(Access::Write);
    }

    /// Prepares the home stream to write, where cudarc takes no error.
    pub(crate) fn write_at_home(&mut self) {
        let _ = self.before_write();
    }

    /// Prepares `stream` to read until the guard drops.
    pub(crate) fn read_on<'a>(&'a self, stream: &'a CudaStream) -> SyncOnDrop<'a> {
        self.read_at_home();
        self.visit(stream, Access::Read)
    }

    /// Prepares `stream` to write until the guard drops.
    pub(crate) fn write_on<'a>(&'a mut self, stream: &'a CudaStream) -> SyncOnDrop<'a> {
        self.write_at_home();
        self.visit(stream, Access::Write)
    }

    pub(crate) fn is_ready(&self) -> Result<bool> {
        self.home.get().refuse_capture("`is_ready`")?;
        for visitor in self.pending_visitors(Access::Read) {
            match &visitor.event {
                Some(event) if !event.get().has_passed()? => return Ok(false),
                Some(_) => {}
                None => visitor.context.synchronize()?,
            }
        }
        self.home.get().is_idle()
    }

    /// Blocks until every use is done.
    pub(crate) fn finish(&mut self, operation: &'static str) -> Result<()> {
        self.home.get().refuse_capture(operation)?;
        self.before_write()?;
        self.home.get().synchronize()
    }

    /// Puts all of `next`'s uses after all of this one's.
    pub(crate) fn pass_to(&mut self, next: &Self) -> Result<()> {
        next.home.get().wait_for(self.end("`move_to`")?.get())
    }

    /// An event that passes when every use is done. No guard may be alive.
    pub(super) fn end(&self, operation: &'static str) -> Result<Event> {
        self.home.get().refuse_capture(operation)?;
        self.await_visitors(Access::Read)?;
        self.home.get().mark()
    }

    fn visitors(&self) -> impl Iterator<Item = &Visitor> {
        iter::successors(self.visitors.get(), |visitor| visitor.next.get()).map(|visitor| &**visitor)
    }

    fn pending_visitors(&self, at_least: Access) -> impl Iterator<Item = &Visitor> {
        self.visitors().filter(move |visitor| visitor.pending.load(Ordering::Acquire) >= at_least as u8)
    }

    fn await_visitors(&self, at_least: Access) -> Result<()> {
        for visitor in self.pending_visitors(at_least) {
            match &visitor.event {
                None => visitor.context.synchronize()?,
                // A capture may not wait for an event from outside it.
                Some(event) if self.home.get().is_capturing()? => event.get().synchronize()?,
                Some(event) => self.home.get().wait_for(event.get())?,
            }
            // Among readers, the same stream may be starting a read whose event is still to come.
            visitor.pending.store(at_least as u8 - 1, Ordering::Release);
        }
        Ok(())
    }

    fn visit<'a>(&'a self, stream: &'a CudaStream, access: Access) -> SyncOnDrop<'a> {
        // In the child of a `fork`, a guard would call the driver when it drops.
        if stream == &**self.home.cudarc() || driver::is_inherited() {
            return NO_GUARD;
        }
        StreamRef::with(stream, |guest| {
            let home = self.home.get();
            let captures = |stream: StreamRef<'_>| stream.is_capturing() == Ok(true);
            // A capturing guest cannot follow a running stream; any guest can join the home's capture.
            if (captures(guest) && !captures(home)) || guest.follow(home).is_err() {
                let _ = home.synchronize();
            }
            // Asked again: the guest may have joined a capture just now, or failed to join a spoilt one.
            if captures(guest) {
                // Nothing runs until the graph is launched.
                return NO_GUARD;
            }
            self.guard(stream, guest, access)
        })
    }

    fn guard<'a>(&'a self, stream: &'a CudaStream, guest: StreamRef<'_>, access: Access) -> SyncOnDrop<'a> {
        let enlist = |id: Option<u64>| {
            let new = || Visitor {
                context: guest.context().clone(),
                stream: id,
                event: id.and_then(|_| GuardEvent::new(stream)),
                pending: AtomicU8::new(0),
                next: Link::new(),
            };
            let mut visitor = self.visitors.get_or_init(|| Box::new(new()));
            while visitor.stream != id || visitor.context != *guest.context() {
                visitor = visitor.next.get_or_init(|| Box::new(new()));
            }
            visitor.pending.fetch_max(access as u8, Ordering::AcqRel);
            visitor.event.as_ref()
        };
        if GuardEvent::is_disabled_on(stream) {
            enlist(None);
            return NO_GUARD;
        }
        let can_record = stream.context().is_managing_stream_synchronization()
            && !guest.is_per_thread()
            && self.visitors().count() < MAX_VISITORS;
        match can_record.then(|| enlist(Some(guest.unique_id().ok()?))).flatten() {
            Some(event) => event.guard(stream),
            None => SyncOnDrop::sync_stream(stream),
        }
    }
}

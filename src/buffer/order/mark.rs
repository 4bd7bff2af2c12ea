//! The fences that dropped buffers wait behind.

use std::sync::{Arc, OnceLock, atomic::Ordering};

use super::{
    Capture,
    ledger::{Calling, Ledger},
    lock,
    uses::UseEnd,
};
use crate::{
    alloc::pool::Fence,
    error::{Error, Result},
    sys::driver::stream::{Event, StreamRef},
};

/// The end of every use of the buffers that were dropped from one stream between two of its events.
pub(crate) struct Mark {
    ledger: Arc<Ledger>,
    /// Empty until it is recorded, and then `None` if the work was already done.
    event: OnceLock<Option<Event>>,
}

impl Mark {
    pub(super) fn new(ledger: Arc<Ledger>) -> Self {
        Self { ledger, event: OnceLock::new() }
    }

    /// With `may_be_idle` it first asks the stream, since a new event on an idle one takes a moment to pass.
    fn record_with(&self, calling: &Calling<'_>, may_be_idle: bool) -> Result<()> {
        if self.is_recorded() {
            return Ok(());
        }
        let (ledger, stream) = (&self.ledger, self.ledger.stream.get());
        if Capture::on_this_thread().is_some()
            && (ledger.is_out_of_reach() || ledger.owes_a_wait_for_a_context())
        {
            // A wait for the whole context would spoil the capture.
            return Err(Error::Capturing { operation: "reusing a dropped buffer" });
        }
        let event = if ledger.is_out_of_reach() {
            ledger.close(self);
            ledger.pay_debts(calling, UseEnd::wait)?;
            stream.context().synchronize()?;
            None
        } else {
            stream.refuse_capture("reusing a dropped buffer")?;
            ledger.close(self);
            ledger.pay_debts(calling, |debt| debt.hold_back(stream))?;
            if may_be_idle && stream.is_idle()? { None } else { Some(stream.mark()?) }
        };
        self.event.get_or_init(|| event);
        Ok(())
    }

    fn recorded_event(&self) -> Result<Option<&Event>> {
        self.record()?;
        Ok(self.event.get().and_then(Option::as_ref))
    }
}

impl Fence for Mark {
    fn stream(&self) -> Option<u64> {
        Some(self.ledger.id)
    }

    fn is_recorded(&self) -> bool {
        self.event.get().is_some()
    }

    fn has_passed(&self) -> Result<bool> {
        if !self.is_recorded()
            && self.ledger.cannot_capture()
            && !self.ledger.owes_a_wait_for_a_context()
            && let Ok(calling) = self.ledger.calling.try_lock()
        {
            match self.record_with(&calling, true) {
                Err(Error::Capturing { .. }) => {}
                outcome => outcome?,
            }
        }
        match self.event.get() {
            Some(event) => event.as_ref().map_or(Ok(true), |event| event.get().has_passed()),
            None => {
                self.ledger.is_wanted.store(true, Ordering::Relaxed);
                Ok(false)
            }
        }
    }

    fn record(&self) -> Result<()> {
        if self.is_recorded() { Ok(()) } else { self.record_with(&lock(&self.ledger.calling), false) }
    }

    fn wait(&self) -> Result<()> {
        self.recorded_event()?.map_or(Ok(()), |event| event.get().synchronize())
    }

    fn hold_back(&self, stream: StreamRef<'_>) -> Result<()> {
        self.recorded_event()?.map_or(Ok(()), |event| stream.wait_for(event.get()))
    }
}

/// The end of an array that was on several streams.
pub(crate) struct Marks(pub(crate) Vec<Arc<Mark>>);

impl Fence for Marks {
    fn stream(&self) -> Option<u64> {
        None
    }

    fn is_recorded(&self) -> bool {
        self.0.iter().all(|mark| mark.is_recorded())
    }

    fn has_passed(&self) -> Result<bool> {
        // Each is asked, so that each stream learns that its event is wanted.
        self.0.iter().try_fold(true, |passed, mark| Ok(mark.has_passed()? && passed))
    }

    fn record(&self) -> Result<()> {
        self.0.iter().try_for_each(|mark| mark.record())
    }

    fn wait(&self) -> Result<()> {
        self.0.iter().try_for_each(|mark| mark.wait())
    }

    fn hold_back(&self, stream: StreamRef<'_>) -> Result<()> {
        self.0.iter().try_for_each(|mark| mark.hold_back(stream))
    }
}

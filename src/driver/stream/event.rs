//! Events: points in a stream's work that the CPU or another stream can wait for.

use std::{mem::ManuallyDrop, ptr};

use cudarc::driver::{CudaEvent, CudaStream, SyncOnDrop, sys};

use super::{context_of, finished};
use crate::{
    driver::{Context, call, is_inherited},
    error::Result,
};

/// Either kind of event, borrowed. One that was never recorded has passed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EventRef<'a> {
    context: &'a Context,
    pub(super) raw: sys::CUevent,
}

impl EventRef<'_> {
    pub(crate) fn has_passed(self) -> Result<bool> {
        let _entered = self.context.enter()?;
        // SAFETY: the event is alive.
        finished("cuEventQuery", unsafe { sys::cuEventQuery(self.raw) })
    }

    pub(crate) fn synchronize(self) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the event is alive.
        unsafe { call!(cuEventSynchronize(self.raw)) }
    }
}

/// An event that this crate records.
#[derive(Debug)]
pub(crate) struct Event {
    context: Context,
    raw: sys::CUevent,
}

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for Event {}
// SAFETY: the driver serialises calls on one event.
unsafe impl Sync for Event {}

impl Event {
    pub(crate) fn new(context: &Context) -> Result<Self> {
        let _entered = context.enter()?;
        let mut raw = ptr::null_mut();
        // SAFETY: the out-pointer is to a local.
        unsafe { call!(cuEventCreate(&mut raw, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)) }?;
        Ok(Self { context: context.clone(), raw })
    }

    pub(crate) fn get(&self) -> EventRef<'_> {
        EventRef { context: &self.context, raw: self.raw }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if is_inherited() {
            return;
        }
        let _entered = self.context.enter();
        // SAFETY: the event is ours, and may be destroyed before it has passed.
        unsafe { sys::cuEventDestroy_v2(self.raw) };
    }
}

/// An event that cudarc records, when it drops the guard of a copy or a library call.
#[derive(Debug)]
pub(crate) struct GuardEvent {
    event: ManuallyDrop<CudaEvent>,
    context: Context,
}

impl GuardEvent {
    pub(crate) fn new(stream: &CudaStream) -> Option<Self> {
        let context = context_of(stream);
        let entered = context.enter().ok()?;
        // The failure can be one that other code left for cudarc's next call, so put it back.
        let event =
            stream.context().new_event(None).map_err(|error| stream.context().record_err::<()>(Err(error)));
        drop(entered);
        Some(Self { event: ManuallyDrop::new(event.ok()?), context })
    }

    /// Whether an error waits for cudarc's next call on `stream`. Its guards then do nothing.
    pub(crate) fn is_disabled_on(stream: &CudaStream) -> bool {
        let waiting = stream.context().check_err();
        stream.context().record_err(waiting);
        waiting.is_err()
    }

    pub(crate) fn guard<'a>(&'a self, stream: &'a CudaStream) -> SyncOnDrop<'a> {
        SyncOnDrop::Record(Some((&self.event, stream)))
    }

    pub(crate) fn get(&self) -> EventRef<'_> {
        EventRef { context: &self.context, raw: self.event.cu_event() }
    }
}

impl Drop for GuardEvent {
    fn drop(&mut self) {
        if is_inherited() {
            return;
        }
        let _entered = self.context.enter();
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.event) };
    }
}

//! Events that cudarc records for us, after a launch, or when it drops the guard of a copy or a library call.
//!
//! A guard does nothing if its event's `CudaContext` holds an error for the next call, and any other argument of
//! the same call can put one there. So these events belong to a twin: a private `CudaContext` for the same
//! context, which no other code can reach.

use std::{
    collections::HashMap,
    mem::{self, ManuallyDrop},
    sync::{Arc, Mutex, PoisonError},
};

use cudarc::driver::{CudaContext, CudaEvent, CudaStream, SyncOnDrop};

use super::{EventRef, StreamRef};
use crate::{
    driver::{Context, call, is_inherited},
    error::Result,
};

/// The private stand-ins for one context. Dropping them would destroy it, so they last as long as the process,
/// and serve any later context that gets the same handle.
struct Twins {
    for_events: Arc<CudaContext>,
    /// A guard also does nothing unless its stream's `CudaContext` counts a created stream. These two belong to a
    /// second twin that always does, and that takes the guards' own errors.
    default_stream: Arc<CudaStream>,
    per_thread_stream: Arc<CudaStream>,
    /// It belongs to a third twin, whose error only refused launches take.
    for_refusals: Arc<CudaStream>,
}

impl Twins {
    /// The caller has entered `context`, which cudarc's calls here bind.
    fn of(context: &Context) -> Result<&'static Self> {
        static TWINS: Mutex<Option<HashMap<(usize, usize), &Twins>>> = Mutex::new(None);
        let original = context.cudarc();
        let key = (original.cu_ctx().addr(), original.ordinal());
        let mut known = TWINS.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(twins) = known.get_or_insert_default().get(&key) {
            return Ok(twins);
        }
        let twin = || {
            // SAFETY: the context is alive and of that device. The twin is leaked, so it destroys nothing.
            unsafe {
                CudaContext::from_raw_context(original.ordinal(), original.cu_device(), original.cu_ctx())
            }
            .inspect(|twin| mem::forget(twin.clone()))
        };
        let (for_events, for_streams) = (twin()?, twin()?);
        // SAFETY: the twin has no slice to track. With tracking on, `new_stream` would wait for the device.
        // The stream is only counted: it is destroyed here, and its wrapper never used or dropped.
        unsafe {
            for_streams.disable_event_tracking();
            let counted = ManuallyDrop::new(for_streams.new_stream()?);
            for_streams.enable_event_tracking();
            call!(cuStreamDestroy_v2(counted.cu_stream()))?;
        }
        let (default_stream, per_thread_stream) =
            (for_streams.default_stream(), for_streams.per_thread_stream());
        let for_refusals = twin()?.default_stream();
        let twins = Box::leak(Box::new(Self { for_events, default_stream, per_thread_stream, for_refusals }));
        Ok(known.get_or_insert_default().entry(key).or_insert(twins))
    }
}

pub(super) fn stream_for_refusals(context: &Context) -> Result<&'static CudaStream> {
    let _entered = context.enter()?;
    Ok(&Twins::of(context)?.for_refusals)
}

pub(crate) struct GuardEvent {
    event: ManuallyDrop<CudaEvent>,
    twins: &'static Twins,
    context: Context,
}

impl GuardEvent {
    pub(crate) fn new(context: &Context) -> Result<Self> {
        let _entered = context.enter()?;
        let twins = Twins::of(context)?;
        Ok(Self {
            event: ManuallyDrop::new(twins.for_events.new_event(None)?),
            twins,
            context: context.clone(),
        })
    }

    /// Whether a guard on `stream` would record. It does not on a created stream with event tracking off.
    pub(crate) fn works_on(stream: &CudaStream) -> bool {
        StreamRef::with(stream, |it| it.is_default() || it.is_per_thread())
            || stream.context().is_managing_stream_synchronization()
    }

    /// Whether an error waits for cudarc's next call on `stream`. A guard then does not wait for it either.
    pub(crate) fn has_error_waiting(stream: &CudaStream) -> bool {
        let waiting = stream.context().check_err();
        stream.context().record_err(waiting);
        waiting.is_err()
    }

    pub(crate) fn guard<'a>(&'a self, stream: &'a CudaStream) -> SyncOnDrop<'a> {
        let stand_ins = [&self.twins.default_stream, &self.twins.per_thread_stream];
        let stand_in = stand_ins.into_iter().find(|it| it.cu_stream() == stream.cu_stream());
        SyncOnDrop::Record(Some((&self.event, stand_in.map_or(stream, |it| it))))
    }

    pub(super) fn cudarc(&self) -> &CudaEvent {
        &self.event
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
        // A dead context's error must not disable the guards of the next one at its address.
        let _ = self.twins.for_events.check_err();
    }
}

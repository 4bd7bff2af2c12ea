//! What cudarc does for us after a launch, or when it drops the guard of a copy or a library call: it records an event,
//! or waits for the stream.
//!
//! A guard does nothing if its `CudaContext` holds an error for the next call, and any thread or any other argument of
//! the same call can put one there. So these guards belong to a twin: a private `CudaContext` for the same
//! context, which no other code can reach.

use std::{
    collections::{HashMap, hash_map::Entry},
    mem::{self, ManuallyDrop},
    ptr,
    sync::{Arc, Mutex},
};

use cudarc::driver::{CudaContext, CudaEvent, CudaStream, SyncOnDrop};

use super::{EventRef, TOO_NEW};
use crate::{
    error::Result,
    sys::{
        driver::{Context, call, is_inherited},
        lock,
    },
};

/// The private stand-ins for one context. Dropping them would destroy it, so they last as long as the process,
/// and serve any later context that gets the same handle.
struct Twins {
    for_events: Arc<CudaContext>,
    /// A guard also does nothing unless its stream's `CudaContext` tracks events and counts a created stream. This
    /// twin always does, and takes the guards' own errors.
    for_streams: Arc<CudaContext>,
}

/// The caller has entered `context`, which cudarc binds.
fn twin_of(context: &Context) -> Result<Arc<CudaContext>> {
    let original = context.cudarc();
    // SAFETY: the context is alive and of that device. The twin is leaked, so it destroys nothing.
    let twin = unsafe {
        CudaContext::from_raw_context(original.ordinal(), original.cu_device(), original.cu_ctx())
    }?;
    mem::forget(twin.clone());
    Ok(twin)
}

impl Twins {
    /// The caller has entered `context`, which cudarc's calls here bind.
    fn of(context: &Context) -> Result<&'static Self> {
        static TWINS: Mutex<Option<HashMap<(usize, usize), &Twins>>> = Mutex::new(None);
        let original = context.cudarc();
        let key = (original.cu_ctx().addr(), original.ordinal());
        let mut known = lock(&TWINS);
        if let Some(twins) = known.get_or_insert_default().get(&key) {
            return Ok(twins);
        }
        let (for_events, for_streams) = (twin_of(context)?, twin_of(context)?);
        // SAFETY: the twin has no slice to track. With tracking on, `new_stream` would wait for the device.
        // The stream is only counted: it is destroyed here, and its wrapper never used or dropped.
        unsafe {
            for_streams.disable_event_tracking();
            let counted = ManuallyDrop::new(for_streams.new_stream()?);
            for_streams.enable_event_tracking();
            call!(cuStreamDestroy_v2(counted.cu_stream()))?;
        }
        let twins = Box::leak(Box::new(Self { for_events, for_streams }));
        Ok(known.get_or_insert_default().entry(key).or_insert(twins))
    }
}

/// A guard whose drop waits for `stream`, whatever error cudarc holds by then.
pub(crate) fn waiting_guard(stream: &CudaStream) -> Result<SyncOnDrop<'static>> {
    /// By context, GPU and stream. The driver reuses handles, so there are about as many as streams at once.
    type StandIns = HashMap<(usize, usize, usize), &'static CudaStream>;
    static STAND_INS: Mutex<Option<StandIns>> = Mutex::new(None);
    let context = Context::borrowed(stream.context());
    let _entered = context.enter()?;
    let key = (context.cudarc().cu_ctx().addr(), context.cudarc().ordinal(), stream.cu_stream().addr());
    let mut known = lock(&STAND_INS);
    let stand_in = match known.get_or_insert_default().entry(key) {
        Entry::Occupied(stand_in) => *stand_in.get(),
        Entry::Vacant(place) => {
            *place.insert(&**Box::leak(Box::new(stand_in_for(stream, &twin_of(context)?))))
        }
    };
    // An earlier stream with this handle may have left one.
    let _ = stand_in.context().check_err();
    Ok(SyncOnDrop::sync_stream(stand_in))
}

/// The same stream, as one of `twin`'s. cudarc has a call for that only from 0.19.10.
fn stand_in_for(stream: &CudaStream, twin: &Arc<CudaContext>) -> ManuallyDrop<CudaStream> {
    let offset = ptr::from_ref(stream.context()).addr().wrapping_sub(ptr::from_ref(stream).addr());
    assert!(offset < size_of::<CudaStream>(), "{TOO_NEW}");
    // SAFETY: a stream is plain values and the `Arc` at that offset. The copy is never dropped, and needs no share in
    // the twin, which is leaked.
    unsafe {
        let mut copy = ManuallyDrop::new(ptr::read(stream));
        (&raw mut *copy).byte_add(offset).cast::<Arc<CudaContext>>().copy_from(twin, 1);
        copy
    }
}

/// An event that cudarc records on one stream, even with its event tracking off.
pub(crate) struct GuardEvent {
    event: ManuallyDrop<CudaEvent>,
    stream: ManuallyDrop<CudaStream>,
    twins: &'static Twins,
    context: Context,
}

impl GuardEvent {
    pub(crate) fn new(stream: &CudaStream) -> Result<Self> {
        let context = Context::borrowed(stream.context());
        let _entered = context.enter()?;
        let twins = Twins::of(context)?;
        let stream = stand_in_for(stream, &twins.for_streams);
        let event = ManuallyDrop::new(twins.for_events.new_event(None)?);
        Ok(Self { event, stream, twins, context: context.clone() })
    }

    /// The stream must outlive the guard.
    pub(crate) fn guard(&self) -> SyncOnDrop<'_> {
        SyncOnDrop::Record(Some((&self.event, &self.stream)))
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
        // SAFETY: the field is not used again.
        let event = unsafe { ManuallyDrop::take(&mut self.event) };
        let (context, twins) = (self.context.clone(), self.twins);
        super::disposal::dispose(move || {
            let _entered = context.enter();
            drop(event);
            // A dead context's error must not disable the guards of the next one at its address.
            let _ = twins.for_events.check_err();
        });
    }
}

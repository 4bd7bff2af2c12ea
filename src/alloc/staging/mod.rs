//! Copies between ordinary memory, such as an arena's window, and device memory.
//!
//! The driver copies pageable memory at the speed of one thread's `memcpy`. So a large transfer goes in chunks
//! through *lanes*: pinned buffers with a thread and a stream each. A small one goes through pinned *slots*, on the
//! caller's stream. One that gets neither is left to the driver, and waited for. So is a large one from or to a pinned
//! pool, by the driver's view of that memory.

mod lane;
mod slots;

use std::{
    num::NonZero,
    sync::{
        Arc, LazyLock, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread,
};

use lane::Lane;
use slots::Slots;

use super::memory::drivers_view;
use crate::{
    error::Result,
    sys::{
        driver::{Context, stream::StreamRef},
        lock,
    },
};

/// Enough threads to fill the bus. It bounds an arena's pinned memory, however many threads transfer.
const MAX_LANES: usize = 8;

/// Below this, lanes gain too little to be worth pinning their buffers.
pub(crate) const MIN_STAGED_BYTES: usize = 256 << 10;

/// What makes another thread worth starting.
const MIN_BYTES_PER_LANE: usize = 4 << 20;

/// A lane overlaps its `memcpy` with the bus only if it has several chunks.
const MIN_CHUNKS_PER_LANE: usize = 4;

/// The same `bytes` at their two addresses.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    pub(crate) host: *mut u8,
    pub(crate) device: u64,
    pub(crate) bytes: usize,
}

impl Transfer {
    /// The same by the driver's view, if the host's side is in a pinned pool and large enough to be worth a wait.
    fn direct(self) -> Option<Self> {
        let host = (self.bytes >= MIN_STAGED_BYTES).then(|| drivers_view(self.host, self.bytes))??;
        Some(Self { host, ..self })
    }

    /// # Safety
    /// Both ranges are valid, and only earlier work of `stream` touches them, until this returns.
    unsafe fn upload_and_wait(self, stream: StreamRef<'_>) -> Result<()> {
        // SAFETY: the ranges are this call's until the wait is over.
        unsafe { stream.upload(self.device, self.host, self.bytes) }.and(stream.synchronize())
    }

    /// # Safety
    /// As for [`Self::upload_and_wait`].
    unsafe fn download_and_wait(self, stream: StreamRef<'_>) -> Result<()> {
        // SAFETY: the ranges are this call's until the wait is over.
        unsafe { stream.download(self.host, self.device, self.bytes) }.and_then(|()| stream.synchronize())
    }

    fn split_at(self, bytes: usize) -> (Self, Self) {
        let (host, device) = (self.host.wrapping_add(bytes), self.device + bytes as u64);
        (Self { bytes, ..self }, Self { host, device, bytes: self.bytes - bytes })
    }
}

/// Deals a transfer out to threads, each byte once.
#[derive(Debug)]
struct Chunks {
    whole: Transfer,
    chunk_bytes: usize,
    next: AtomicUsize,
}

// SAFETY: it touches no memory itself, and the chunks that it gives out are disjoint.
unsafe impl Sync for Chunks {}

impl Chunks {
    fn new(whole: Transfer, lanes: usize) -> Self {
        let chunk_bytes =
            (whole.bytes / (lanes * MIN_CHUNKS_PER_LANE)).next_power_of_two().min(lane::BUFFER_BYTES);
        Self { whole, chunk_bytes, next: AtomicUsize::new(0) }
    }
}

impl Iterator for &Chunks {
    type Item = Transfer;

    fn next(&mut self) -> Option<Transfer> {
        let Transfer { host, device, bytes } = self.whole;
        let start = self.next.fetch_add(self.chunk_bytes, Ordering::Relaxed);
        (start < bytes).then(|| Transfer {
            host: host.wrapping_add(start),
            device: device + start as u64,
            bytes: self.chunk_bytes.min(bytes - start),
        })
    }
}

/// The pinned buffers that serve a pool's transfers, outside its limit.
#[derive(Debug, Default)]
pub(crate) struct Staging {
    idle: Mutex<Vec<Lane>>,
    /// Those idle, those in use, and those being made.
    count: AtomicUsize,
    slots: Mutex<Option<Arc<Slots>>>,
    /// They are there, or being made.
    has_slots: AtomicBool,
}

impl Staging {
    /// The bytes have arrived when `stream`'s later work starts, and the host's side is free when this returns.
    /// After a failure nothing is queued.
    ///
    /// # Safety
    /// Both ranges are valid. Nothing else writes the host's side during the call, or touches the device's until
    /// `stream` has passed this point. Below [`MIN_STAGED_BYTES`], earlier work of `stream` may.
    pub(crate) unsafe fn upload(&self, transfer: Transfer, stream: StreamRef<'_>) -> Result<()> {
        if let Some(direct) = transfer.direct() {
            // SAFETY: what the caller promises of the bytes holds for their other view.
            return unsafe { direct.upload_and_wait(stream) };
        }
        // SAFETY: the caller's promise, and each chunk goes to one lane.
        let staged =
            self.run(transfer, stream.context(), Lane::new, |lane, chunks| unsafe { lane.upload(chunks) });
        staged.unwrap_or_else(|| {
            let slots = (transfer.bytes < MIN_STAGED_BYTES).then(|| self.slots_for(stream)).flatten();
            let mut rest = transfer;
            while let Some(slots) = slots.as_ref().filter(|_| rest.bytes > 0) {
                let (chunk, after) = rest.split_at(rest.bytes.min(slots::SLOT_BYTES));
                // SAFETY: the caller's promise, and the chunk fits a slot.
                let Some(queued) = (unsafe { slots.upload(chunk, stream) }) else { break };
                queued.inspect_err(|_| _ = stream.synchronize())?;
                rest = after;
            }
            if rest.bytes == 0 {
                return Ok(());
            }
            // SAFETY: it is the end of the caller's ranges.
            unsafe { rest.upload_and_wait(stream) }
        })
    }

    /// Returns when the bytes have arrived.
    ///
    /// # Safety
    /// Both ranges are valid. Nothing else touches the host's side or writes the device's, queued work included.
    /// Below [`MIN_STAGED_BYTES`], earlier work of `stream` may.
    pub(crate) unsafe fn download(&self, transfer: Transfer, stream: StreamRef<'_>) -> Result<()> {
        if let Some(direct) = transfer.direct() {
            // SAFETY: what the caller promises of the bytes holds for their other view.
            return unsafe { direct.download_and_wait(stream) };
        }
        // SAFETY: the caller's promise, and each chunk goes to one lane.
        let staged =
            self.run(transfer, stream.context(), Lane::new, |lane, chunks| unsafe { lane.download(chunks) });
        let through_a_slot = || {
            // A slot saves a download 2 µs, which is no reason to pin any.
            let slots = self.slots().clone().filter(|_| transfer.bytes <= slots::SLOT_BYTES)?;
            // SAFETY: the caller's promise, and the transfer fits a slot.
            unsafe { slots.download(transfer, stream) }
        };
        // SAFETY: these are the caller's ranges.
        staged.or_else(through_a_slot).unwrap_or_else(|| unsafe { transfer.download_and_wait(stream) })
    }

    /// The slots, made on first use, if `stream` can upload through them.
    fn slots_for(&self, stream: StreamRef<'_>) -> Option<Arc<Slots>> {
        if !self.has_slots.load(Ordering::Relaxed) && !self.has_slots.swap(true, Ordering::Relaxed) {
            // Pinning is slow, so not under the lock. Other threads do without meanwhile.
            match Slots::new(stream.context()) {
                Ok(slots) => *self.slots() = Some(Arc::new(slots)),
                Err(_) => self.has_slots.store(false, Ordering::Relaxed),
            }
        }
        self.slots().clone().filter(|slots| slots.can_serve(stream))
    }

    fn slots(&self) -> MutexGuard<'_, Option<Arc<Slots>>> {
        lock(&self.slots)
    }

    /// Does the transfer on as many lanes as suit it, or gives `None` to leave it to the driver.
    fn run(
        &self,
        transfer: Transfer,
        context: &Context,
        make: fn(&Context) -> Result<Lane>,
        work: impl Fn(&mut Lane, &Chunks) -> Result<()> + Sync,
    ) -> Option<Result<()>> {
        static CORES: LazyLock<usize> =
            LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));
        if transfer.bytes < MIN_STAGED_BYTES {
            return (transfer.bytes == 0).then_some(Ok(()));
        }
        let wanted = (transfer.bytes / MIN_BYTES_PER_LANE).clamp(1, *CORES);
        let mut lanes: Vec<_> = (0..wanted).map_while(|_| self.take(|| make(context))).collect();
        let chunks = &Chunks::new(transfer, lanes.len().max(1));
        let (own, others) = lanes.split_first_mut()?;
        let result = thread::scope(|scope| {
            // If a thread cannot start, the rest take its chunks.
            let spawn = |lane| thread::Builder::new().spawn_scoped(scope, || work(lane, chunks)).ok();
            let helpers: Vec<_> = others.iter_mut().filter_map(spawn).collect();
            let results = helpers.into_iter().map(|helper| helper.join().expect("a lane does not panic"));
            results.fold(work(own, chunks), Result::and)
        });
        self.idle().append(&mut lanes);
        Some(result)
    }

    fn take(&self, make: impl FnOnce() -> Result<Lane>) -> Option<Lane> {
        let idle = self.idle().pop();
        idle.or_else(|| {
            let one_more = |count| (count < MAX_LANES).then_some(count + 1);
            self.count.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).ok()?;
            make().map_err(|_| self.count.fetch_sub(1, Ordering::Relaxed)).ok()
        })
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Lane>> {
        lock(&self.idle)
    }

    pub(super) fn bytes(&self) -> usize {
        let slot_bytes = if self.has_slots.load(Ordering::Relaxed) { slots::BYTES } else { 0 };
        self.count.load(Ordering::Relaxed) * lane::BYTES + slot_bytes
    }

    /// Drops the buffers that are idle.
    pub(super) fn release(&self) {
        let idle = std::mem::take(&mut *self.idle());
        let freed = idle.len();
        drop(idle);
        self.count.fetch_sub(freed, Ordering::Relaxed);
        let slots = self.slots().take();
        if slots.is_some() {
            self.has_slots.store(false, Ordering::Relaxed);
        }
    }
}

#[cfg(test)]
mod tests;

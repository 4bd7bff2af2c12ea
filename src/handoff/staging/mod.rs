//! Copies between an arena's window and its device memory.
//!
//! The window is pageable, which the driver copies at the speed of one thread's `memcpy`. So a large
//! transfer goes in chunks through pinned buffers, on several threads. A small one, or one that gets no
//! buffer, is left to the driver.

mod lane;

use std::{
    num::NonZero,
    sync::{
        LazyLock, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
};

use lane::Lane;

use crate::{
    allocators::Staging,
    driver::{Context, stream::StreamRef},
    error::Result,
};

/// Enough threads to fill the bus. It bounds an arena's pinned memory, however many threads transfer.
const MAX_LANES: usize = 8;

/// Below this, staging gains too little to be worth pinning its buffers.
pub(super) const MIN_STAGED_BYTES: usize = 256 << 10;

/// What makes another thread worth starting.
const MIN_BYTES_PER_LANE: usize = 4 << 20;

/// A lane overlaps its `memcpy` with the bus only if it has several chunks.
const MIN_CHUNKS_PER_LANE: usize = 4;

/// The same `bytes` at their two addresses.
#[derive(Clone, Copy, Debug)]
pub(super) struct Transfer {
    pub(super) host: *mut u8,
    pub(super) device: u64,
    pub(super) bytes: usize,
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

/// An arena's staging.
#[derive(Debug, Default)]
pub(super) struct Lanes {
    idle: Mutex<Vec<Lane>>,
    /// Those idle, those in use, and those being made.
    count: AtomicUsize,
}

impl Lanes {
    /// The bytes have arrived when `stream`'s later work starts. After a failure nothing is queued.
    ///
    /// # Safety
    /// Both ranges are valid, and nothing else touches them, until `stream` has passed this point.
    pub(super) unsafe fn upload(&self, transfer: Transfer, stream: StreamRef<'_>) -> Result<()> {
        // SAFETY: the caller's promise, and each chunk goes to one lane.
        let staged =
            self.run(transfer, stream.context(), Lane::new, |lane, chunks| unsafe { lane.upload(chunks) });
        // SAFETY: the caller's promise.
        staged.unwrap_or_else(|| unsafe { stream.upload(transfer.device, transfer.host, transfer.bytes) })
    }

    /// [`Self::upload`] from memory that the caller has only until this returns.
    ///
    /// # Safety
    /// As for [`Self::upload`], but the host's side need only last for the call.
    pub(super) unsafe fn upload_borrowed(&self, transfer: Transfer, stream: StreamRef<'_>) -> Result<()> {
        // SAFETY: the caller's promise, and the copy is waited for.
        unsafe { self.upload(transfer, stream) }?;
        stream.synchronize()
    }

    /// Returns when the bytes have arrived.
    ///
    /// # Safety
    /// Both ranges are valid, and nothing else touches them, queued work included.
    pub(super) unsafe fn download(&self, transfer: Transfer, stream: StreamRef<'_>) -> Result<()> {
        // SAFETY: the caller's promise, and each chunk goes to one lane.
        let staged =
            self.run(transfer, stream.context(), Lane::new, |lane, chunks| unsafe { lane.download(chunks) });
        staged.unwrap_or_else(|| {
            // SAFETY: the caller's promise, and the copy is waited for.
            unsafe { stream.download(transfer.host, transfer.device, transfer.bytes) }?;
            stream.synchronize()
        })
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
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Staging for Lanes {
    fn bytes(&self) -> usize {
        self.count.load(Ordering::Relaxed) * lane::BYTES
    }

    fn release(&self) {
        // Freeing pinned memory waits for the GPU, so not under the lock.
        let idle = std::mem::take(&mut *self.idle());
        let freed = idle.len();
        drop(idle);
        self.count.fetch_sub(freed, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests;

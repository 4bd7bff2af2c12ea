//! The memory of buffers that never move: addresses for the greatest length, mapped as far as the buffer has grown.
//!
//! The arena keeps this memory when a buffer shrinks or goes, as it does any other. A new buffer takes over a dropped
//! one's addresses with all that is mapped there, and so grows with no driver call. Beyond that, it has spare chunks
//! moved to its end. Only then is memory created.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use super::{Charge, Growth, Listed};
use crate::{
    alloc::{
        memory::{Mappings, Peers, Physical},
        pool::{Fence, MemoryRange, Patience, Pool, RangeState},
    },
    error::Result,
    sys::{lock, os::GRANULE},
};

/// Chunks are of this size or of one granule, so that any can serve again. Large ones map 15 times as fast.
const LARGE_CHUNK: usize = 32 << 20;

/// One buffer's addresses.
struct Span {
    mappings: Mappings,
    len: usize,
    /// The end of each chunk. They lie side by side from the start.
    ends: Vec<usize>,
    /// How many bytes the buffer may use, or `None` once it is dropped.
    used: Option<usize>,
    /// Work before this may use any of the chunks.
    fence: Option<Arc<dyn Fence>>,
}

impl Span {
    fn mapped(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The chunks that hold nothing of the buffer's.
    fn spare_chunks(&self) -> impl DoubleEndedIterator<Item = Range<usize>> {
        let chunk =
            |index: usize| index.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[index];
        let used = self.used.unwrap_or(0);
        let first = if used == 0 { 0 } else { self.ends.partition_point(|&end| end < used) + 1 };
        (first..self.ends.len()).map(chunk)
    }

    fn spare(&self) -> usize {
        self.spare_chunks().next().map_or(0, |first| self.mapped() - first.start)
    }

    /// Forgets its fence if that has passed, and says whether it now has none.
    fn is_settled(&mut self, patience: Patience) -> Result<bool> {
        if self.fence.as_deref().map_or(Ok(false), |fence| patience.sees_pass(fence))? {
            self.fence = None;
        }
        Ok(self.fence.is_none())
    }

    fn push(&mut self, chunk: Arc<Physical>) -> Result<()> {
        let end = self.mapped() + chunk.len();
        self.mappings.place(self.mapped(), chunk).map(|()| self.ends.push(end))
    }
}

#[derive(Default)]
struct State {
    /// By address.
    spans: BTreeMap<u64, Span>,
    /// Chunks that are mapped nowhere.
    loose: Vec<Arc<Physical>>,
}

impl State {
    fn span(&mut self, address: u64) -> &mut Span {
        self.spans.get_mut(&address).expect("a span outlives its buffer")
    }

    /// Takes a spare chunk whose size `fits`, from the span with the most to spare. That of `taker` gives none.
    fn take_spare(
        &mut self,
        taker: Option<u64>,
        fits: impl Fn(usize) -> bool,
    ) -> Result<Option<Arc<Physical>>> {
        loop {
            if let Some(index) = self.loose.iter().rposition(|chunk| fits(chunk.len())) {
                return Ok(Some(self.loose.swap_remove(index)));
            }
            let others =
                self.spans.iter_mut().filter(|(address, _)| Some(**address) != taker).map(|(_, span)| span);
            let givers = others.filter(|span| span.spare_chunks().any(|chunk| fits(chunk.len())));
            let settled =
                givers.filter_map(|span| (span.is_settled(Patience::Glance) == Ok(true)).then_some(span));
            let Some(giver) = settled.max_by_key(|span| span.spare()) else { return Ok(None) };
            let last = giver.spare_chunks().next_back().expect("it has a spare chunk");
            // SAFETY: no buffer has the chunk, and the work of the last that had it is done.
            self.loose.extend(unsafe { giver.mappings.unmap(last.start) }?);
            giver.ends.pop();
        }
    }
}

#[derive(Default)]
pub(in crate::alloc::pool) struct Spans {
    /// It is taken before the central pages, and never held while the CPU waits for the GPU.
    state: Mutex<State>,
    /// The bytes of the chunks that no buffer has. They are all charged to the pool, like the others.
    spare: AtomicUsize,
    has_served: AtomicBool,
}

impl Spans {
    pub(in crate::alloc::pool) fn spare(&self) -> usize {
        self.spare.load(Relaxed)
    }

    pub(super) fn has_served(&self) -> bool {
        self.has_served.load(Relaxed)
    }

    fn change<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let result = action(&mut state);
        state.spans.retain(|_, span| span.used.is_some() || !span.ends.is_empty());
        let loose = state.loose.iter().map(|chunk| chunk.len());
        self.spare.store(state.spans.values().map(Span::spare).chain(loose).sum(), Relaxed);
        result
    }

    /// The fences that spare chunks wait behind, after a look at each that does not wait.
    pub(super) fn unsettled(&self, patience: Patience) -> Vec<Arc<dyn Fence>> {
        debug_assert!(patience != Patience::Wait);
        if self.spare() == 0 {
            return Vec::new();
        }
        let spans = &mut lock(&self.state).spans;
        let with_spares = spans.values_mut().filter(|span| span.spare() != 0);
        let unsettled = |span: &mut Span| {
            // A failure comes again in the wait.
            let _ = span.is_settled(patience);
            span.fence.clone()
        };
        with_spares.filter_map(unsettled).collect()
    }

    /// The mapped addresses beyond the buffers' own.
    pub(in crate::alloc::pool) fn unused(&self) -> Vec<MemoryRange> {
        let unused = |(&address, span): (&u64, &mut Span)| {
            let is_settled = span.is_settled(Patience::Glance) == Ok(true);
            let (used, state) =
                (span.used.unwrap_or(0), if is_settled { RangeState::Cached } else { RangeState::Waiting });
            MemoryRange { address: address + used as u64, len: span.mapped() - used, state }
        };
        if self.has_served() { lock(&self.state).spans.iter_mut().map(unused).collect() } else { Vec::new() }
    }
}

impl Growth {
    /// Gives spare chunks back until they make up `bytes`, and says how many bytes went. It does not wait.
    pub(super) fn release_spare_chunks(&self, bytes: usize) -> usize {
        let mut released = 0;
        if self.spans.spare() != 0 {
            self.spans.change(|state| {
                while released < bytes
                    && let Some(Some(chunk)) = self.or_record(state.take_spare(None, |_| true))
                {
                    released += chunk.len();
                }
            });
            self.refund(released);
        }
        released
    }
}

/// A buffer's claim on a span. Dropping it says that no work uses the span.
pub(crate) struct Stationary {
    growth: Arc<Growth>,
    /// Its address, and the whole granules that it may use.
    listed: Listed,
    fence: Option<Arc<dyn Fence>>,
}

impl Stationary {
    /// Addresses for `max_bytes`, for work on `stream`. They may come with memory that earlier work there still uses.
    pub(crate) fn new(pool: &Pool, peers: &Arc<Peers>, max_bytes: usize, stream: u64) -> Result<Self> {
        let (growth, len) = (pool.growth.clone(), max_bytes.max(1).next_multiple_of(GRANULE));
        growth.spans.has_served.store(true, Relaxed);
        let address = growth.spans.change(|state| -> Result<_> {
            // A large chunk could give a short buffer far more memory than it asks for.
            let fits = |span: &Span| {
                span.used.is_none() && span.len >= len && span.mapped() == span.ends.len() * GRANULE
            };
            let free = state.spans.values_mut().filter(|span| fits(span)).filter_map(|span| {
                let is_own = span.fence.as_ref().is_some_and(|fence| fence.stream() == Some(stream));
                (is_own || span.is_settled(Patience::Glance) == Ok(true)).then_some(span)
            });
            if let Some(span) = free.max_by_key(|span| span.mapped()) {
                span.used = Some(0);
                return Ok(span.mappings.base());
            }
            let mappings = Mappings::reserve_for(peers, len, GRANULE)?;
            let address = mappings.base();
            state.spans.insert(address, Span { mappings, len, ends: Vec::new(), used: Some(0), fence: None });
            Ok(address)
        })?;
        Ok(Self { listed: Listed::new(&growth, address), growth, fence: None })
    }

    pub(crate) fn address(&self) -> u64 {
        self.listed.address
    }

    /// How many bytes the buffer may use.
    pub(crate) fn capacity(&self) -> usize {
        self.listed.bytes()
    }

    /// Makes the first `bytes` usable, which are within the addresses. A failure changes nothing for the buffer.
    pub(crate) fn grow_to(&mut self, bytes: usize) -> Result<()> {
        let end = bytes.next_multiple_of(GRANULE);
        let grown = self.extend(end, None).and_then(|missing| {
            if missing != 0 {
                // This may wait for the GPU, so the spans are not locked meanwhile.
                self.extend(end, Some(Charge::new(&self.growth, missing)?))?;
            }
            Ok(())
        });
        self.set_capacity(if grown.is_ok() { end } else { self.capacity() });
        grown.inspect_err(|error| self.growth.record(error.clone()))
    }

    /// Leaves the arena the chunks that hold none of the first `bytes`.
    ///
    /// # Safety
    /// No queued work uses them.
    pub(crate) unsafe fn shrink_to(&mut self, bytes: usize) {
        self.set_capacity(bytes.next_multiple_of(GRANULE).min(self.capacity()));
    }

    /// Leaves the arena the span, which only work before `fence` uses.
    pub(crate) fn free_after(mut self, fence: Arc<dyn Fence>) {
        self.fence = Some(fence);
    }

    fn set_capacity(&mut self, bytes: usize) {
        self.growth.spans.change(|state| state.span(self.address()).used = Some(bytes));
        self.listed.set_bytes(bytes);
    }

    /// Maps chunks up to `end`: spare ones, or else new ones that `charge` pays for. Says how many bytes are missing.
    fn extend(&self, end: usize, mut charge: Option<Charge>) -> Result<usize> {
        let address = self.address();
        self.growth.spans.change(|state| {
            loop {
                // What is mapped is claimed at each step, so that no other buffer takes it.
                let span = state.span(address);
                span.used = Some(span.mapped().min(end));
                let missing = end.saturating_sub(span.mapped());
                if missing == 0 {
                    return Ok(0);
                }
                if let Some(charge) = &mut charge {
                    let len = if missing >= LARGE_CHUNK { LARGE_CHUNK } else { GRANULE };
                    let part = span.mapped()..span.mapped() + len;
                    span.mappings.map(part.clone())?;
                    span.ends.push(part.end);
                    charge.keep(len);
                    self.growth.caches.central().driver_allocations += 1;
                    continue;
                }
                let large = state.take_spare(Some(address), |len| len == LARGE_CHUNK && len <= missing)?;
                let spare = large
                    .map_or_else(|| state.take_spare(Some(address), |len| len == GRANULE), |it| Ok(Some(it)));
                let Some(chunk) = spare? else { return Ok(missing) };
                state.span(address).push(chunk.clone()).inspect_err(|_| state.loose.push(chunk))?;
            }
        })
    }
}

impl Drop for Stationary {
    fn drop(&mut self) {
        if !self.growth.id.is_inherited() {
            let (address, fence) = (self.address(), self.fence.take());
            self.listed.set_bytes(0);
            self.growth.spans.change(|state| {
                let span = state.span(address);
                (span.used, span.fence) = (None, fence);
            });
        }
    }
}

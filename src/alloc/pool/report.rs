//! What a pool tells about its memory.

use std::{fmt, ops::Range};

use super::{Patience, Pool, deferred::Effort};

/// A pool's figures at one moment, in bytes unless stated. It prints as a summary.
///
/// ```
/// use cuda_allocator::{Device, PinnedAlloc};
///
/// let pinned = PinnedAlloc::new(&Device::auto())?;
/// let samples = pinned.try_zeroed_vec::<u32>(1000)?;
/// assert_eq!(pinned.stats().in_use, 4000);
/// println!("{}", pinned.stats());
/// # Ok::<(), cuda_allocator::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Requested and not yet freed. Exact when no other thread is in the pool.
    pub in_use: usize,
    /// The most that `in_use` has been since the pool was made, or since `reset_peak`. It is exact for a
    /// pool that one thread uses. Otherwise it may be off by 8 MiB for each thread, and by 512 KiB for one that
    /// has used no block between 64 KiB and 1 MiB.
    pub peak: usize,
    /// Held from the driver, an arena's kernel heaps and the memory that its graphs share included.
    pub reserved: usize,
    /// The most that `reserved` may be.
    pub limit: usize,
    /// The number of allocations from the driver so far.
    pub driver_allocations: usize,
    /// Freed, and not yet seen to be done with on the GPU. The pool learns that only after a later call with a buffer
    /// on the same stream, or in `trim`, or when it needs the memory.
    pub waiting: usize,
    /// The largest run of free pages: what fits without growing or reclaiming.
    pub largest_free: usize,
    /// Pinned RAM for transfers to and from device or managed memory. It is not part of `reserved`.
    pub staging: usize,
}

/// A size, in the largest unit that it fills.
struct Bytes(usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.checked_ilog(1024).unwrap_or(0) as usize {
            0 => write!(f, "{} B", self.0),
            power => {
                let unit = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power - 1];
                write!(f, "{:.1} {unit}", self.0 as f64 / (1u64 << (10 * power)) as f64)
            }
        }
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in use (peak {}), ", Bytes(self.in_use), Bytes(self.peak))?;
        write!(f, "{} waiting on the GPU, ", Bytes(self.waiting))?;
        write!(f, "largest free block {}; ", Bytes(self.largest_free))?;
        write!(f, "{} reserved of {}, ", Bytes(self.reserved), Bytes(self.limit))?;
        let plural = if self.driver_allocations == 1 { "" } else { "s" };
        write!(f, "{} driver allocation{plural}", self.driver_allocations)?;
        if self.staging != 0 {
            write!(f, "; {} of staging", Bytes(self.staging))?;
        }
        Ok(())
    }
}

/// What a range of memory is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RangeState {
    /// In live blocks, rounding included.
    Used,
    /// Free, and set aside to serve later requests quickly.
    Cached,
    /// Freed, but a GPU may still be using it.
    Waiting,
    /// Free.
    Free,
}

/// Adjacent bytes in one state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryRange {
    /// The first byte: as the CPU sees it for a pool, and as kernels do for a kernel heap and for a buffer from
    /// `with_max_len` or `exportable`.
    pub address: u64,
    /// The number of bytes.
    pub len: usize,
    /// What they are doing.
    pub state: RangeState,
}

impl MemoryRange {
    fn end(&self) -> u64 {
        self.address + self.len as u64
    }
}

/// A map of a pool's or a kernel heap's memory at one moment.
///
/// ```
/// use cuda_allocator::{Device, PinnedAlloc, RangeState};
///
/// let pinned = PinnedAlloc::new(&Device::auto())?;
/// let image = pinned.try_zeroed_vec::<u8>(1 << 20)?;
/// let snapshot = pinned.snapshot();
/// assert_eq!(snapshot.bytes(RangeState::Used), 1 << 20);
/// for range in snapshot.ranges() {
///     println!("{:#x}: {} bytes are {:?}", range.address, range.len, range.state);
/// }
/// # Ok::<(), cuda_allocator::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    ranges: Vec<MemoryRange>,
}

impl Snapshot {
    /// Sorts disjoint ranges, drops the empty ones and joins neighbours that are alike.
    pub(crate) fn new(ranges: impl IntoIterator<Item = MemoryRange>) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|range| range.len != 0).collect();
        ranges.sort_unstable_by_key(|range| range.address);
        ranges.dedup_by(|next, kept| {
            let joins = kept.end() == next.address && kept.state == next.state;
            if joins {
                kept.len += next.len;
            }
            joins
        });
        Self { ranges }
    }

    /// The ranges, by rising address. Addresses between them are not held from the driver.
    pub fn ranges(&self) -> &[MemoryRange] {
        &self.ranges
    }

    /// The total of the ranges in one state.
    pub fn bytes(&self, state: RangeState) -> usize {
        self.ranges.iter().filter(|range| range.state == state).map(|range| range.len).sum()
    }
}

impl Pool {
    pub(crate) fn stats(&self) -> Stats {
        let limit = self.limit();
        if self.is_inherited() {
            return Stats { limit, ..Stats::default() };
        }
        self.growth.catch_up(Patience::Glance);
        let (in_use, peak) = self.caches.read_usage();
        let in_spans: usize =
            self.growth.spans.unsettled(Patience::Glance).iter().map(|(_, bytes)| bytes).sum();
        let waiting = self.growth.deferred.bytes() + in_spans;
        let central = self.caches.central();
        Stats {
            in_use: in_use.min(central.handed_out + central.listed_bytes),
            peak: peak.min(central.peak),
            reserved: central.held + central.charged,
            limit,
            driver_allocations: central.driver_allocations,
            waiting,
            largest_free: central.largest_free(),
            staging: 0,
        }
    }

    pub(crate) fn reset_peak(&self) {
        if !self.is_inherited() {
            self.caches.reset_peak();
        }
    }

    pub(crate) fn available(&self) -> usize {
        if self.is_inherited() {
            return 0;
        }
        self.growth.collect(Effort::CATCH_UP);
        self.growth.release_own_pending(Patience::Glance);
        self.limit().saturating_sub(self.growth.live() + self.growth.deferred.recorded_bytes())
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        if self.is_inherited() {
            return Snapshot::new([]);
        }
        self.growth.catch_up(Patience::Glance);
        let (waiting, caches) = self.growth.deferred.blocks_and(|| self.caches.inventory());
        let all = |ranges: Vec<Range<usize>>, state| {
            ranges.into_iter().map(move |bytes| MemoryRange {
                address: bytes.start as u64,
                len: bytes.len(),
                state,
            })
        };
        let unused = all(waiting, RangeState::Waiting).chain(all(caches.cached, RangeState::Cached));
        let unused = Snapshot::new(unused.chain(all(caches.free, RangeState::Free)));
        let in_regions = overlay(&Snapshot::new(all(caches.held, RangeState::Used)), &unused);
        let listed = self.caches.central().listed.clone().into_iter();
        let listed = listed.map(|(address, len)| MemoryRange { address, len, state: RangeState::Used });
        Snapshot::new(in_regions.ranges.into_iter().chain(listed).chain(self.growth.spans.unused()))
    }
}

/// `under`, with the parts that `over` covers replaced. Each range of `over` lies within one of its.
fn overlay(under: &Snapshot, over: &Snapshot) -> Snapshot {
    let mut ranges = over.ranges.clone();
    let mut covers = over.ranges.iter().peekable();
    for range in &under.ranges {
        let mut show = |address: u64, end: u64| {
            ranges.push(MemoryRange { address, len: (end - address) as usize, state: range.state });
        };
        let mut address = range.address;
        while let Some(cover) = covers.next_if(|cover| cover.address < range.end()) {
            show(address, cover.address);
            address = cover.end();
        }
        show(address, range.end());
    }
    Snapshot::new(ranges)
}

//! A table's memory, as `bucket_layout.cuh` defines and draws it.

#![forbid(unsafe_code)]

use std::{iter, ops::Range};

use bytemuck::{Pod, Zeroable};

use crate::{
    alloc::hasher::mix,
    error::{Error, Result},
};

pub(super) const MOST_ENTRY_BYTES: usize = 1024;
pub(super) const KEY_DISGUISE: u64 = 0xc3a5_c85c_97cb_3127;
pub(super) const MOST_PASSES: u8 = u8::MAX;
const MOST_PROBES: u32 = 64;
/// The largest prime that leaves a probe room to add its step in 32 bits.
const MOST_BUCKETS: u32 = i32::MAX as u32;
const HEADER_BYTES: usize = 16;

/// A table is allocated in these, so that a bucket of 128 bytes is one line of the GPU's cache.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(128))]
pub(super) struct Line([u64; 16]);

/// What comes before the buckets.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Reports {
    pub(super) failures: u64,
    unused: [u64; 15],
    stuck: u64,
    /// Where the `count` kernel leaves its result. The header knows nothing of it.
    pub(super) count: u64,
    padding: [u64; 14],
}

impl Reports {
    pub(super) fn failures(&self) -> Result<u64> {
        if self.stuck == 0 { Ok(self.failures) } else { Err(Error::TableDamaged) }
    }
}

static_assertions::const_assert_eq!(size_of::<Reports>(), 2 * size_of::<Line>());

/// Where an entry's parts lie, and a bucket's.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) key_bytes: usize,
    pub(super) value_bytes: usize,
    value_offset: usize,
    entry_bytes: usize,
    pub(super) slots: usize,
    bucket_bytes: usize,
}

impl Shape {
    pub(super) const fn of(key_bytes: usize, value_bytes: usize) -> Self {
        let alignment = if value_bytes == 0 { 1 } else { 1 << (value_bytes | 16).trailing_zeros() };
        let value_offset = key_bytes.next_multiple_of(alignment);
        let entry_bytes = (value_offset + value_bytes).next_multiple_of(8);
        let slots = if entry_bytes == 8 { 6 } else { 7 };
        let bucket_bytes = (HEADER_BYTES + slots * entry_bytes).next_multiple_of(64);
        Self { key_bytes, value_bytes, value_offset, entry_bytes, slots, bucket_bytes }
    }

    /// How many entries are sure to fit: seven eighths of the slots.
    pub(super) fn capacity(self, buckets: u32) -> usize {
        buckets as usize * self.slots * 7 / 8
    }

    pub(super) fn most_entries(self) -> usize {
        self.capacity(MOST_BUCKETS)
    }

    /// The fewest buckets with that capacity. Their number is prime, so that steps of any length reach them all.
    pub(super) fn buckets_for(self, capacity: usize) -> Option<u32> {
        let least = u32::try_from(capacity.checked_mul(8)?.div_ceil(self.slots * 7)).ok()?;
        (least.max(1)..=MOST_BUCKETS).find(|&n| (2..=n.isqrt()).all(|factor| n % factor != 0))
    }

    pub(super) fn lines(self, buckets: u32) -> usize {
        self.header(buckets).div_ceil(size_of::<Line>())
    }

    /// The offset of a bucket's tags. Its passes are the next word.
    pub(super) fn header(self, bucket: u32) -> usize {
        size_of::<Reports>() + bucket as usize * self.bucket_bytes
    }

    pub(super) fn entry(self, bucket: u32, slot: usize) -> Range<usize> {
        let start = self.header(bucket) + HEADER_BYTES + slot * self.entry_bytes;
        start..start + self.entry_bytes
    }

    pub(super) fn key(self, bucket: u32, slot: usize) -> Range<usize> {
        let start = self.entry(bucket, slot).start;
        start..start + self.key_bytes
    }

    pub(super) fn value(self, bucket: u32, slot: usize) -> Range<usize> {
        let start = self.entry(bucket, slot).start + self.value_offset;
        start..start + self.value_bytes
    }
}

/// A bucket's first word. The CPU has no use for its lock or its version.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Tags(u64);

impl Tags {
    pub(super) const EMPTY_SLOT: u64 = 0;
    const FIRST_TAG: u64 = 2;
    const KEY_TAGS: u32 = 62;
    const SLOT_BITS: usize = 6;

    pub(super) fn get(self, slot: usize) -> u64 {
        (self.0 >> (slot * Self::SLOT_BITS)) % (1 << Self::SLOT_BITS)
    }

    pub(super) fn has_key(self, slot: usize) -> bool {
        self.get(slot) >= Self::FIRST_TAG
    }

    pub(super) fn set(&mut self, slot: usize, tag: u64) {
        self.0 ^= (self.get(slot) ^ tag) << (slot * Self::SLOT_BITS);
    }
}

/// A key's way through the buckets.
#[derive(Clone, Copy)]
pub(super) struct Probe {
    home: u32,
    salt: u32,
    buckets: u32,
}

impl Probe {
    /// `key` has its disguise on.
    #[inline]
    pub(super) fn of(key: &[u8], seed: u64, buckets: u32) -> Self {
        let hash = key.chunks(8).fold(seed, |hash, chunk| {
            let mut word = [0; 8];
            word[..chunk.len()].copy_from_slice(chunk);
            mix(hash ^ u64::from_le_bytes(word))
        });
        Self { home: scaled((hash >> 32) as u32, buckets), salt: hash as u32, buckets }
    }

    pub(super) fn tag(self) -> u64 {
        Tags::FIRST_TAG + u64::from(scaled(self.salt << 16, Tags::KEY_TAGS))
    }

    /// Which byte of a bucket's header counts this key's passes.
    pub(super) fn passes_offset(self) -> usize {
        size_of::<Tags>() + self.salt as usize % 8
    }

    /// The slots that kernels look at first.
    pub(super) fn preferred_slots(self, shape: Shape) -> Range<usize> {
        let first = shape.slots % 2 + 2 * scaled(self.salt << 22, 3) as usize;
        let is_narrow = shape.key_bytes <= 8 && shape.entry_bytes <= 16;
        if is_narrow { first..first + 2 } else { 0..0 }
    }

    pub(super) fn way(self) -> impl Iterator<Item = u32> {
        let step = 1 + scaled(self.salt, self.buckets - 1);
        let next =
            move |bucket: &u32| Some((bucket + step).checked_sub(self.buckets).unwrap_or(bucket + step));
        iter::successors(Some(self.home), next).take(self.buckets.min(MOST_PROBES) as usize)
    }
}

/// Maps all 32 bits evenly onto the numbers below `range`.
fn scaled(bits: u32, range: u32) -> u32 {
    ((u64::from(bits) * u64::from(range)) >> 32) as u32
}

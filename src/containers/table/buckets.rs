//! A table's buckets while the CPU has them. Kernels can leave any bytes there, so this is safe code with bounded loops.

#![forbid(unsafe_code)]

use std::marker::PhantomData;

use allocator_api2::vec::Vec;
use bytemuck::{Pod, bytes_of, bytes_of_mut, cast_slice, cast_slice_mut, from_bytes, from_bytes_mut};

use super::layout::{KEY_DISGUISE, Line, MOST_ENTRY_BYTES, MOST_PASSES, Probe, Reports, Shape, Tags};
use crate::{
    alloc::CudaAlloc,
    error::{Error, Result},
};

#[derive(Clone, Copy)]
pub(super) struct Place {
    bucket: u32,
    slot: usize,
}

pub(super) struct Buckets<K, V, A: CudaAlloc> {
    pub(super) lines: Vec<Line, A>,
    pub(super) count: u32,
    pub(super) seed: u64,
    entries: PhantomData<(K, V)>,
}

/// Puts the disguise on a key, or takes it off.
#[inline]
fn toggle_disguise<K: Pod>(mut key: K) -> K {
    bytes_of_mut(&mut key).iter_mut().zip(KEY_DISGUISE.to_le_bytes()).for_each(|(byte, mask)| *byte ^= mask);
    key
}

impl<K: Pod, V: Pod, A: CudaAlloc> Buckets<K, V, A> {
    pub(super) const SHAPE: Shape = {
        assert!(size_of::<K>() > 0, "a table's keys have at least one byte");
        assert!(
            size_of::<K>() + size_of::<V>() <= MOST_ENTRY_BYTES,
            "a key and its value have at most 1,024 bytes"
        );
        assert!(align_of::<V>() <= 16, "a table's values are aligned to at most 16 bytes");
        assert!(size_of::<V>() > 0 || align_of::<V>() == 1, "a value of no size has no alignment");
        Shape::of(size_of::<K>(), size_of::<V>())
    };

    /// The buckets and the lines that `capacity` entries need.
    pub(super) fn size_for(capacity: usize) -> Result<(u32, usize)> {
        let too_many = Error::TableTooLarge { requested: capacity, max: Self::SHAPE.most_entries() };
        let count = Self::SHAPE.buckets_for(capacity).ok_or(too_many)?;
        Ok((count, Self::SHAPE.lines(count)))
    }

    pub(super) fn new(lines: Vec<Line, A>, count: u32, seed: u64) -> Self {
        Self { lines, count, seed, entries: PhantomData }
    }

    pub(super) fn reports(&self) -> &Reports {
        from_bytes(&self.bytes()[..size_of::<Reports>()])
    }

    pub(super) fn reports_mut(&mut self) -> &mut Reports {
        from_bytes_mut(&mut self.bytes_mut()[..size_of::<Reports>()])
    }

    pub(super) fn find(&self, key: &K) -> Option<Place> {
        let stored = toggle_disguise(*key);
        let probe = self.probe(&stored);
        for bucket in probe.way() {
            let tags = self.tags(bucket);
            let has_it = |&slot: &usize| {
                tags.get(slot) == probe.tag()
                    && self.bytes()[Self::SHAPE.key(bucket, slot)] == *bytes_of(&stored)
            };
            if let Some(slot) = (0..Self::SHAPE.slots).find(has_it) {
                return Some(Place { bucket, slot });
            }
            if self.bytes()[Self::SHAPE.header(bucket) + probe.passes_offset()] == 0 {
                break;
            }
        }
        None
    }

    /// Adds a key that is absent. False if no bucket on its way has room.
    #[must_use]
    pub(super) fn add(&mut self, key: K, value: V) -> bool {
        let stored = toggle_disguise(key);
        let probe = self.probe(&stored);
        let room_in = |bucket| {
            let is_empty = |&slot: &usize| self.tags(bucket).get(slot) == Tags::EMPTY_SLOT;
            probe
                .preferred_slots(Self::SHAPE)
                .chain(0..Self::SHAPE.slots)
                .find(is_empty)
                .map(|slot| Place { bucket, slot })
        };
        let Some(place) = probe.way().find_map(room_in) else { return false };
        self.bytes_mut()[Self::SHAPE.key(place.bucket, place.slot)].copy_from_slice(bytes_of(&stored));
        *self.value_mut(place) = value;
        self.mark(probe, place, probe.tag(), 1);
        true
    }

    pub(super) fn remove(&mut self, key: &K) -> Option<V> {
        let place = self.find(key)?;
        let value = *self.value(place);
        // Kernels take any key that they see in a narrow entry for a live one.
        self.bytes_mut()[Self::SHAPE.entry(place.bucket, place.slot)].fill(0);
        self.mark(self.probe(&toggle_disguise(*key)), place, Tags::EMPTY_SLOT, -1);
        Some(value)
    }

    /// The places that have a key.
    pub(super) fn places(&self) -> impl Iterator<Item = Place> {
        (0..self.count).flat_map(|bucket| {
            let tags = self.tags(bucket);
            (0..Self::SHAPE.slots)
                .filter(move |&slot| tags.has_key(slot))
                .map(move |slot| Place { bucket, slot })
        })
    }

    pub(super) fn key(&self, place: Place) -> K {
        toggle_disguise(bytemuck::pod_read_unaligned(
            &self.bytes()[Self::SHAPE.key(place.bucket, place.slot)],
        ))
    }

    pub(super) fn value(&self, place: Place) -> &V {
        from_bytes(&self.bytes()[Self::SHAPE.value(place.bucket, place.slot)])
    }

    pub(super) fn value_mut(&mut self, place: Place) -> &mut V {
        from_bytes_mut(&mut self.bytes_mut()[Self::SHAPE.value(place.bucket, place.slot)])
    }

    /// Sets a slot's tag, and changes the key's count in each bucket that it passes on its way there.
    fn mark(&mut self, probe: Probe, place: Place, tag: u64, change: i8) {
        for bucket in probe.way().take_while(|&bucket| bucket != place.bucket) {
            let passes = &mut self.bytes_mut()[Self::SHAPE.header(bucket) + probe.passes_offset()];
            if *passes < MOST_PASSES {
                *passes = passes.saturating_add_signed(change);
            }
        }
        let header = &mut self.bytes_mut()[Self::SHAPE.header(place.bucket)..];
        from_bytes_mut::<Tags>(&mut header[..size_of::<Tags>()]).set(place.slot, tag);
    }

    fn probe(&self, stored: &K) -> Probe {
        Probe::of(bytes_of(stored), self.seed, self.count)
    }

    fn tags(&self, bucket: u32) -> Tags {
        *from_bytes(&self.bytes()[Self::SHAPE.header(bucket)..][..size_of::<Tags>()])
    }

    fn bytes(&self) -> &[u8] {
        cast_slice(&self.lines)
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        cast_slice_mut(&mut self.lines)
    }
}

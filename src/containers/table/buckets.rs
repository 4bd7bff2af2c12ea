//! A level's buckets while the CPU has them. Kernels can leave any bytes there, so this is safe code with bounded loops.

#![forbid(unsafe_code)]

use std::{
    marker::PhantomData,
    ops::{Deref, DerefMut},
};

use bytemuck::{
    Pod, Zeroable, bytes_of, bytes_of_mut, cast_slice, cast_slice_mut, from_bytes, from_bytes_mut,
};

use super::layout::{Head, KEY_DISGUISE, Line, MOST_PASSES, Probe, Shape, Tags};

#[derive(Clone, Copy)]
pub(super) struct Place {
    bucket: u32,
    slot: usize,
}

/// `L` owns or borrows the lines.
#[derive(Clone, Copy)]
pub(super) struct Buckets<K, V, L> {
    pub(super) lines: L,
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

impl<K: Pod, V: Pod, L: Deref<Target = [Line]>> Buckets<K, V, L> {
    const SHAPE: Shape = Shape::for_entries::<K, V>();

    pub(super) fn new(lines: L, count: u32, seed: u64) -> Self {
        Self { lines, count, seed, entries: PhantomData }
    }

    pub(super) fn borrowed(&self) -> Buckets<K, V, &[Line]> {
        Buckets::new(&self.lines, self.count, self.seed)
    }

    pub(super) fn head(&self) -> &Head {
        from_bytes(&self.bytes()[..size_of::<Head>()])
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

    pub(super) fn key(&self, place: Place) -> K {
        toggle_disguise(bytemuck::pod_read_unaligned(
            &self.bytes()[Self::SHAPE.key(place.bucket, place.slot)],
        ))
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
}

impl<'a, K: Pod, V: Pod> Buckets<K, V, &'a [Line]> {
    /// The places that have a key.
    pub(super) fn places(self) -> impl Iterator<Item = Place> {
        (0..self.count).flat_map(move |bucket| {
            let tags = self.tags(bucket);
            (0..Self::SHAPE.slots)
                .filter(move |&slot| tags.has_key(slot))
                .map(move |slot| Place { bucket, slot })
        })
    }

    pub(super) fn value(self, place: Place) -> &'a V {
        from_bytes(&cast_slice(self.lines)[Self::SHAPE.value(place.bucket, place.slot)])
    }
}

impl<'a, K: Pod, V: Pod> Buckets<K, V, &'a mut [Line]> {
    pub(super) fn into_value(self, place: Place) -> &'a mut V {
        from_bytes_mut(&mut cast_slice_mut(self.lines)[Self::SHAPE.value(place.bucket, place.slot)])
    }
}

impl<K: Pod, V: Pod, L: DerefMut<Target = [Line]>> Buckets<K, V, L> {
    pub(super) fn borrowed_mut(&mut self) -> Buckets<K, V, &mut [Line]> {
        Buckets::new(&mut self.lines, self.count, self.seed)
    }

    pub(super) fn head_mut(&mut self) -> &mut Head {
        from_bytes_mut(&mut self.bytes_mut()[..size_of::<Head>()])
    }

    /// It zeroes the head too.
    pub(super) fn clear(&mut self) {
        self.lines.fill(Zeroable::zeroed());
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
        self.bytes_mut()[Self::SHAPE.value(place.bucket, place.slot)].copy_from_slice(bytes_of(&value));
        self.mark(probe, place, probe.tag(), 1);
        true
    }

    /// Empties the place where the key was found.
    pub(super) fn remove(&mut self, key: &K, place: Place) -> V {
        let value = *self.borrowed().value(place);
        // Kernels take any key that they see in a narrow entry for a live one.
        self.bytes_mut()[Self::SHAPE.entry(place.bucket, place.slot)].fill(0);
        self.mark(self.probe(&toggle_disguise(*key)), place, Tags::EMPTY_SLOT, -1);
        value
    }

    pub(super) fn seal_home(&mut self, key: &K) {
        self.tags_mut(self.probe(&toggle_disguise(*key)).home).seal();
    }

    /// Sets a slot's tag, and changes the key's count in each bucket that it passes on its way there.
    fn mark(&mut self, probe: Probe, place: Place, tag: u64, change: i8) {
        for bucket in probe.way().take_while(|&bucket| bucket != place.bucket) {
            let passes = &mut self.bytes_mut()[Self::SHAPE.header(bucket) + probe.passes_offset()];
            if *passes < MOST_PASSES {
                *passes = passes.saturating_add_signed(change);
            }
        }
        self.tags_mut(place.bucket).set(place.slot, tag);
    }

    fn tags_mut(&mut self, bucket: u32) -> &mut Tags {
        from_bytes_mut(&mut self.bytes_mut()[Self::SHAPE.header(bucket)..][..size_of::<Tags>()])
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        cast_slice_mut(&mut self.lines)
    }
}

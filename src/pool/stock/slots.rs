//! The slabs, under a lock for each class in each shard. A thread takes slots from its own shard, so threads
//! that free what they allocated never meet. A slot always goes back to the shard that it came from.

use std::{array, ops::Range, sync::OnceLock};

use super::slab_map::{SlabMap, SlabName};
use crate::pool::{
    placement::{Class, SLOT_CLASSES, Slabs},
    sync::{
        BriefLock, MutexGuard,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

const MAX_SHARDS: usize = 16;
/// A shard with a slab open in every class holds 2 MiB, so a pool has one for each this much of its limit.
const LIMIT_PER_SHARD: usize = 64 << 20;

type Shard = [BriefLock<Slabs>; SLOT_CLASSES];

/// A bit for each shard that may have a free slot of some class. A bit changes under that shard's lock, and is
/// cleared only by a search of all the shards, so in a pool with room these are only read.
#[repr(align(64))]
struct Stocked(AtomicU32);

pub(super) struct Slots {
    shards: Box<[OnceLock<Box<Shard>>]>,
    stocked: [Stocked; SLOT_CLASSES],
    map: SlabMap,
}

impl Slots {
    pub(super) fn new(limit: usize) -> Self {
        let shards = (0..(limit / LIMIT_PER_SHARD).clamp(1, MAX_SHARDS)).map(|_| OnceLock::new()).collect();
        let slots =
            Self { shards, stocked: array::from_fn(|_| Stocked(AtomicU32::new(0))), map: SlabMap::default() };
        slots.open_shard(0);
        slots
    }

    pub(super) fn shards(&self) -> usize {
        self.shards.len()
    }

    /// It must not overlap [`Self::lock_all`].
    pub(super) fn open_shard(&self, shard: usize) {
        self.shards[shard]
            .get_or_init(|| Box::new(array::from_fn(|index| BriefLock::new(Slabs::new(Class::at(index))))));
    }

    /// Takes a slot from `shard`, of a slab in the run from `new_run` if need be. Then `refill` may take more.
    pub(super) fn take(
        &self,
        class: Class,
        shard: usize,
        new_run: impl FnOnce() -> Option<usize>,
        refill: impl FnOnce(&mut Slabs),
    ) -> Option<usize> {
        let mut slabs = self.lock(class, shard);
        let slot = slabs.take().or_else(|| new_run().map(|run| self.add(&mut slabs, class, shard, run)))?;
        refill(&mut slabs);
        Some(slot)
    }

    /// Makes a run into a slab, and takes a slot of it.
    pub(super) fn take_of_run(&self, class: Class, shard: usize, run: usize) -> usize {
        self.add(&mut self.lock(class, shard), class, shard, run)
    }

    /// Takes a slot from any shard that has one, trying `first` first. Then `refill` may take more.
    pub(super) fn take_from_any(
        &self,
        class: Class,
        first: usize,
        mut refill: impl FnMut(&mut Slabs),
    ) -> Option<usize> {
        let stocked = &self.stocked[class.index()].0;
        let candidates = stocked.load(Relaxed);
        let mut shards = (first..self.shards()).chain(0..first).filter(|shard| candidates >> shard & 1 == 1);
        shards.find_map(|shard| {
            let mut slabs = self.lock(class, shard);
            let slot = slabs.take().inspect(|_| refill(&mut slabs));
            if slabs.is_full() {
                stocked.fetch_and(!(1 << shard), Relaxed);
            }
            slot
        })
    }

    /// Frees the blocks that are slots. The run of a slab that is left empty goes to `give_run` with its class,
    /// and a block that is no slot with none.
    pub(super) fn give(&self, mut blocks: &[usize], give_run: impl Fn(Option<Class>, usize)) {
        let mut held: Option<(Class, usize, MutexGuard<'_, Slabs>)> = None;
        while let [first, rest @ ..] = blocks {
            let Some((SlabName { class, shard, id }, start)) = self.map.find(*first) else {
                give_run(None, *first);
                blocks = rest;
                continue;
            };
            let run_class = class.run_class();
            let slab = start..start + run_class.size();
            let (slots, others) =
                blocks.split_at(1 + rest.iter().take_while(|&next| slab.contains(next)).count());
            blocks = others;
            held.take_if(|held| (held.0, held.1) != (class, shard));
            let (.., slabs) = held.get_or_insert_with(|| {
                let slabs = self.lock(class, shard);
                self.mark_stocked(class, shard);
                (class, shard, slabs)
            });
            // Still under the lock, so that the pages are never out of a reclaimer's sight.
            if slabs.give(id, slots) {
                self.map.remove(slab);
                give_run(Some(run_class), start);
            }
        }
    }

    /// The addresses of the slot that `address` is in.
    pub(super) fn slot_around(&self, address: usize) -> Option<Range<usize>> {
        let (name, slab) = self.map.find(address)?;
        let start = address - (address - slab) % name.class.size();
        Some(start..start + name.class.size())
    }

    pub(super) fn lock_all(&self) -> Vec<MutexGuard<'_, Slabs>> {
        self.shards
            .iter()
            .filter_map(OnceLock::get)
            .flat_map(|shard| shard.iter().map(BriefLock::lock))
            .collect()
    }

    fn lock(&self, class: Class, shard: usize) -> MutexGuard<'_, Slabs> {
        self.shards[shard].get().expect("a shard is opened before a cache names it")[class.index()].lock()
    }

    fn add(&self, slabs: &mut Slabs, class: Class, shard: usize, run: usize) -> usize {
        self.map.insert(run..run + class.run_class().size(), SlabName { class, shard, id: slabs.add(run) });
        self.mark_stocked(class, shard);
        slabs.take().expect("a new slab has a free slot")
    }

    fn mark_stocked(&self, class: Class, shard: usize) {
        let stocked = &self.stocked[class.index()].0;
        if stocked.load(Relaxed) >> shard & 1 == 0 {
            stocked.fetch_or(1 << shard, Relaxed);
        }
    }
}

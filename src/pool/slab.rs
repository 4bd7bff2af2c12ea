//! Runs of pages that are cut into equal slots. Nothing is stored in the slots themselves, since a
//! free-list link there would migrate managed pages.

use std::{array, ops::Range};

use super::{
    class::{CLASSES, Class, MAX_SLOTS, PAGE},
    space::{Owner, Space},
};

const WORD: usize = u64::BITS as usize;

struct Slab {
    class: Class,
    address: usize,
    first_page: usize,
    /// A bit for each free slot.
    free: [u64; MAX_SLOTS / WORD],
    /// `used == class.slots() - free.count_ones()`, and 0 only for a spare record.
    used: u16,
    slots: u16,
    /// `open[class][position]` is this slab, while `used < slots`.
    position: u32,
}

impl Slab {
    fn pages(&self) -> Range<usize> {
        self.first_page..self.first_page + usize::from(self.slots) * self.class.size() / PAGE
    }

    fn slot_of(&self, address: usize) -> usize {
        ((address - self.address) as u32 / self.class.size() as u32) as usize
    }

    fn slot_range(&self, slot: usize) -> Range<usize> {
        let start = self.address + slot * self.class.size();
        start..start + self.class.size()
    }

    fn is_free(&self, slot: usize) -> bool {
        self.free[slot / WORD] & (1 << (slot % WORD)) != 0
    }
}

pub(super) struct Slabs {
    records: Vec<Slab>,
    spare: Vec<u32>,
    /// For each class, the slabs that have a free slot.
    open: [Vec<u32>; CLASSES],
}

impl Slabs {
    pub(super) fn new() -> Self {
        Self { records: Vec::new(), spare: Vec::new(), open: array::from_fn(|_| Vec::new()) }
    }

    /// Takes a slot of a slab that is open already.
    pub(super) fn take_open(&mut self, class: Class) -> Option<usize> {
        let open = &mut self.open[class.index()];
        let slab = &mut self.records[*open.last()? as usize];
        let word = slab.free.iter().position(|&word| word != 0)?;
        let slot = word * WORD + slab.free[word].trailing_zeros() as usize;
        slab.free[word] &= slab.free[word] - 1;
        slab.used += 1;
        if slab.used == slab.slots {
            open.pop();
        }
        Some(slab.slot_range(slot).start)
    }

    /// Takes a slot, of a new slab if need be.
    pub(super) fn take(&mut self, class: Class, space: &mut Space) -> Option<usize> {
        if self.open[class.index()].is_empty() {
            self.add(class, space)?;
        }
        self.take_open(class)
    }

    /// Frees a slot, and gives its size. A slab that is left empty goes back to the buddy.
    pub(super) fn give(&mut self, id: u32, address: usize, space: &mut Space) -> usize {
        let slab = &mut self.records[id as usize];
        let (class, slot) = (slab.class, slab.slot_of(address));
        debug_assert!(!slab.is_free(slot), "{address:#x} is freed twice");
        let open = &mut self.open[class.index()];
        if slab.used == slab.slots {
            slab.position = open.len() as u32;
            open.push(id);
        }
        slab.free[slot / WORD] |= 1 << (slot % WORD);
        slab.used -= 1;
        if slab.used == 0 {
            let (pages, position) = (slab.pages(), slab.position);
            open.swap_remove(position as usize);
            if let Some(&moved) = open.get(position as usize) {
                self.records[moved as usize].position = position;
            }
            pages.clone().for_each(|page| space.set_owner(page, Owner::None));
            space.pages.free(pages);
            self.spare.push(id);
        }
        class.size()
    }

    /// The addresses of the taken slot that `address` is in.
    pub(super) fn slot_around(&self, id: u32, address: usize) -> Option<Range<usize>> {
        let slab = &self.records[id as usize];
        let slot = slab.slot_of(address);
        (!slab.is_free(slot)).then(|| slab.slot_range(slot))
    }

    /// The addresses of every free slot.
    pub(super) fn free_slots(&self) -> impl Iterator<Item = Range<usize>> {
        let open = self.open.iter().flatten().map(|&id| &self.records[id as usize]);
        open.flat_map(|slab| {
            (0..MAX_SLOTS).filter(|&slot| slab.is_free(slot)).map(|slot| slab.slot_range(slot))
        })
    }

    fn add(&mut self, class: Class, space: &mut Space) -> Option<()> {
        let slots = class.slots();
        let first_page = space.pages.allocate(slots * class.size() / PAGE, 1)?;
        let bits_of = |word: usize| ((1u128 << slots.saturating_sub(word * WORD).min(WORD)) - 1) as u64;
        let slab = Slab {
            class,
            address: space.address(first_page),
            first_page,
            free: array::from_fn(bits_of),
            used: 0,
            slots: slots as u16,
            position: 0,
        };
        let id = self.spare.pop().unwrap_or(self.records.len() as u32);
        slab.pages().for_each(|page| space.set_owner(page, Owner::Slab(id)));
        match self.records.get_mut(id as usize) {
            Some(record) => *record = slab,
            None => self.records.push(slab),
        }
        self.open[class.index()].push(id);
        Some(())
    }
}

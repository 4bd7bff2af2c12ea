//! Hands out and takes back blocks of the memory that a pool holds.

use std::ops::Range;

use super::{
    bins::Bins,
    class::{Class, PAGE, Shape},
    slab::Slabs,
    space::{Owner, Space},
};

/// The size of the bins for parked runs, in threads' bins.
const PARKING: usize = 8;

/// A block is known by its address alone, so it may be larger than its holder thinks.
pub(super) struct Blocks {
    pub(super) space: Space,
    pub(super) slabs: Slabs,
    /// Runs that threads' caches had no room for. Passing them on whole keeps the lock short. They
    /// go back to the buddy as soon as it lacks room, so they never make the pool grow.
    pub(super) parked: Bins,
    /// The bytes of every block that is live, cached or waiting.
    pub(super) handed_out: usize,
    /// The most that `handed_out` has been.
    pub(super) peak: usize,
}

impl Blocks {
    pub(super) fn new(span: Option<usize>, limit: usize) -> Self {
        Self {
            space: Space::new(span),
            slabs: Slabs::new(),
            parked: Bins::new(limit, PARKING),
            handed_out: 0,
            peak: 0,
        }
    }

    pub(super) fn take(&mut self, shape: Shape) -> Option<usize> {
        let parked = shape.class.and_then(|class| self.parked.pop(class, shape.align));
        parked.or_else(|| self.cut(shape)).or_else(|| {
            self.unpark();
            self.cut(shape)
        })
    }

    /// Takes back a block of `class` that is likely to be asked for again.
    pub(super) fn park(&mut self, class: Class, address: usize) {
        if class.is_slotted() || self.parked.push(class, address).is_none() {
            self.give(address);
        }
    }

    pub(super) fn unpark(&mut self) {
        for class in Class::all() {
            while let Some(address) = self.parked.pop(class, 1) {
                self.give(address);
            }
        }
    }

    fn cut(&mut self, shape: Shape) -> Option<usize> {
        let address = match shape.slab_class() {
            Some(class) => self.slabs.take(class, &mut self.space)?,
            None => {
                let first = self.space.pages.allocate(shape.size / PAGE, shape.align / PAGE)?;
                self.space.set_owner(first, Owner::Run((shape.size / PAGE) as u32));
                self.space.address(first)
            }
        };
        self.hand_out(shape.size);
        Some(address)
    }

    /// Takes a slot only if that needs no more pages.
    pub(super) fn take_spare(&mut self, class: Class) -> Option<usize> {
        self.slabs.take_open(class).inspect(|_| self.hand_out(class.size()))
    }

    pub(super) fn give(&mut self, address: usize) {
        let Some(page) = self.space.page(address) else { return };
        self.handed_out -= match self.space.owner(page) {
            Owner::Slab(id) => self.slabs.give(id, address, &mut self.space),
            Owner::Run(len) => {
                self.space.set_owner(page, Owner::None);
                self.space.pages.free(page..page + len as usize);
                len as usize * PAGE
            }
            Owner::None => 0,
        };
    }

    /// The pages of the block at `address`, unless it is a slot.
    pub(super) fn run(&self, address: usize) -> Option<Range<usize>> {
        self.space.run_at(self.space.page(address)?)
    }

    /// Makes the run at `address` hold `size` bytes, if the pages after it allow.
    pub(super) fn resize(&mut self, address: usize, size: usize) -> Option<()> {
        let run = self.run(address)?;
        let end = run.start + size.div_ceil(PAGE);
        if end <= run.end {
            self.space.pages.free(end..run.end);
        } else if !self.space.pages.claim(run.end..end) {
            return None;
        }
        self.space.set_owner(run.start, Owner::Run((end - run.start) as u32));
        self.handed_out -= run.len() * PAGE;
        self.hand_out((end - run.start) * PAGE);
        Some(())
    }

    /// Makes adjacent runs, which together have `pages`, into one of `len` pages and another of the
    /// rest. Gives the address of the rest.
    pub(super) fn recut(&mut self, pages: Range<usize>, len: usize) -> Option<usize> {
        let mut page = pages.start;
        while let Some(run) = (page < pages.end).then(|| self.space.run_at(page)).flatten() {
            self.space.set_owner(page, Owner::None);
            page = run.end;
        }
        self.space.set_owner(pages.start, Owner::Run(len as u32));
        let rest = pages.start + len..pages.end;
        (!rest.is_empty()).then(|| {
            self.space.set_owner(rest.start, Owner::Run(rest.len() as u32));
            self.space.address(rest.start)
        })
    }

    /// The addresses of the handed-out block that `address` is in.
    pub(super) fn around(&self, address: usize) -> Option<Range<usize>> {
        let page = self.space.page(address)?;
        match self.space.owner(page) {
            Owner::Slab(id) => self.slabs.slot_around(id, address),
            Owner::Run(_) | Owner::None => self.space.run_around(page).map(|run| self.addresses(run)),
        }
    }

    pub(super) fn addresses(&self, pages: Range<usize>) -> Range<usize> {
        let start = self.space.address(pages.start);
        start..start + pages.len() * PAGE
    }

    fn hand_out(&mut self, bytes: usize) {
        self.handed_out += bytes;
        self.peak = self.peak.max(self.handed_out);
    }
}

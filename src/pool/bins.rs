//! A bounded stack of free blocks for each class.

use super::class::{CLASSES, Class, QUANTUM};

/// The most blocks in a bin.
const MAX_BLOCKS: usize = if cfg!(loom) { 2 } else { 128 };
/// The most bytes in a thread's bin.
const MAX_BYTES: usize = 2 << 20;
/// A thread's bin holds at most the pool's limit divided by this.
const LIMIT_SHARE: usize = 2048;

/// `bottom <= top <= end`, and the bin's blocks are `addresses[bottom..top]`, oldest first.
#[derive(Clone, Copy, Default)]
struct Bin {
    bottom: u16,
    top: u16,
    end: u16,
}

static_assertions::const_assert!(CLASSES * MAX_BLOCKS <= u16::MAX as usize);

pub(super) struct Bins {
    bins: [Bin; CLASSES],
    addresses: Box<[usize]>,
}

impl Bins {
    /// Bins as large as those of this many threads, in a pool with this limit.
    pub(super) fn new(limit: usize, threads: usize) -> Self {
        let bytes = threads * MAX_BYTES.min(limit / LIMIT_SHARE);
        let (mut bins, mut end) = ([Bin::default(); CLASSES], 0);
        for class in Class::all() {
            let bottom = end;
            end += MAX_BLOCKS.min(bytes / class.size()) as u16;
            bins[class.index()] = Bin { bottom, top: bottom, end };
        }
        Self { bins, addresses: vec![0; end.into()].into() }
    }

    /// The newest block, if it has the alignment. One that shrank into the class where it lay may not.
    #[inline(always)]
    pub(super) fn pop(&mut self, class: Class, align: usize) -> Option<usize> {
        let bin = self.bins.get_mut(class.index()).filter(|bin| bin.top != bin.bottom)?;
        let address = *self.addresses.get(usize::from(bin.top - 1))?;
        // The mask is a constant 0 for most types.
        if address & (align - 1) & !(QUANTUM - 1) != 0 {
            return None;
        }
        bin.top -= 1;
        Some(address)
    }

    /// `None` if the bin is full.
    #[inline(always)]
    pub(super) fn push(&mut self, class: Class, address: usize) -> Option<()> {
        let bin = self.bins.get_mut(class.index()).filter(|bin| bin.top != bin.end)?;
        let place = self.addresses.get_mut(usize::from(bin.top))?;
        bin.top += 1;
        *place = address;
        Some(())
    }

    /// Fills up to half of a bin, so that the blocks come out in the order that `take` gave them.
    pub(super) fn refill(&mut self, class: Class, take: impl FnMut() -> Option<usize>) {
        let bin = &mut self.bins[class.index()];
        let (start, half) = (usize::from(bin.top), usize::from(bin.bottom + (bin.end - bin.bottom) / 2));
        for (index, address) in (start..half).zip(std::iter::from_fn(take)) {
            self.addresses[index] = address;
            bin.top += 1;
        }
        self.addresses[start..bin.top.into()].reverse();
    }

    /// Gives up the older half of a bin's blocks.
    pub(super) fn shed(&mut self, class: Class, give: impl FnMut(usize)) {
        let bin = &mut self.bins[class.index()];
        let blocks = &mut self.addresses[bin.bottom.into()..bin.top.into()];
        let count = blocks.len() / 2;
        blocks[..count].iter().copied().for_each(give);
        blocks.copy_within(count.., 0);
        bin.top -= count as u16;
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = usize> {
        self.bins.iter().flat_map(|bin| &self.addresses[bin.bottom.into()..bin.top.into()]).copied()
    }

    pub(super) fn drain(&mut self, give: impl FnMut(usize)) {
        self.blocks().for_each(give);
        self.bins.iter_mut().for_each(|bin| bin.top = bin.bottom);
    }
}

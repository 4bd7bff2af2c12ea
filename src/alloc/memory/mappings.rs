//! A range of device addresses, and the physical memory that is mapped in it. Arenas and kernel heaps share it.

use std::{collections::BTreeMap, mem, ops::Range, sync::Arc};

use super::{Peers, physical::Physical};
use crate::{
    error::Result,
    sys::driver::{Context, vmm, vmm::Abilities},
};

/// Dropping it leaks what is still mapped, and the addresses too, since a kernel may be using them.
#[derive(Debug)]
pub(crate) struct Mappings {
    peers: Arc<Peers>,
    base: u64,
    len: usize,
    /// By offset from `base`. They are disjoint.
    mapped: BTreeMap<usize, Arc<Physical>>,
}

impl Mappings {
    /// `len` addresses with no memory behind them. Both numbers are multiples of [`vmm::granularity`].
    pub(crate) fn reserve(context: &Context, len: usize, alignment: usize) -> Result<Self> {
        Self::reserve_for(&Arc::new(Peers::new(context)), len, alignment)
    }

    /// The same, for memory that `peers` may use too.
    pub(crate) fn reserve_for(peers: &Arc<Peers>, len: usize, alignment: usize) -> Result<Self> {
        let base = vmm::reserve(peers.owner(), len, alignment)?;
        Ok(Self { peers: peers.clone(), base, len, mapped: BTreeMap::new() })
    }

    pub(crate) fn base(&self) -> u64 {
        self.base
    }

    /// The offsets from the start of the lowest mapping to the end of the highest.
    pub(crate) fn extent(&self) -> Option<Range<usize>> {
        let ((&start, _), (&last, memory)) =
            self.mapped.first_key_value().zip(self.mapped.last_key_value())?;
        Some(start..last + memory.len())
    }

    /// The offsets of each mapping, in order.
    pub(crate) fn parts(&self) -> impl Iterator<Item = Range<usize>> {
        self.mapped.iter().map(|(&start, memory)| start..start + memory.len())
    }

    /// [`Self::map`] for each of `parts`, or for none.
    pub(crate) fn map_all(&mut self, parts: &[Range<usize>]) -> Result<()> {
        for (done, part) in parts.iter().enumerate() {
            if let Err(error) = self.map(part.clone()) {
                // SAFETY: those were mapped just now, and nobody has seen them.
                parts[..done].iter().for_each(|part| _ = unsafe { self.unmap(part.start) });
                return Err(error);
            }
        }
        Ok(())
    }

    /// Puts other memory, by its offsets, within the place of the mapping that starts at `offset`. After a failure
    /// that mapping is back, unless the driver refuses that too.
    ///
    /// # Safety
    /// As for [`Self::unmap`].
    pub(crate) unsafe fn replace(
        &mut self,
        offset: usize,
        others: Vec<(usize, Arc<Physical>)>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let Some(old) = unsafe { self.unmap(offset) }? else { return Ok(()) };
        let placed = others.iter().try_for_each(|(at, memory)| self.place(*at, memory.clone()));
        if placed.is_err() {
            // SAFETY: they were mapped just now, and nobody has seen them.
            others.iter().try_for_each(|(at, _)| unsafe { self.unmap(*at) }.map(drop))?;
            self.place(offset, old)?;
        }
        placed
    }

    /// Backs unused offsets with new memory, as one mapping. A failure changes nothing.
    pub(crate) fn map(&mut self, part: Range<usize>) -> Result<()> {
        let wanted = self.peers.abilities()?;
        self.map_first_of(part, wanted, wanted.fallbacks())
    }

    /// [`Self::map`] for memory that will be [exported](Self::export).
    #[cfg(target_os = "linux")]
    pub(crate) fn map_exportable(&mut self, part: Range<usize>) -> Result<()> {
        let wanted = Abilities { export: true, ..self.peers.abilities()? };
        self.map_first_of(part, wanted, wanted.fallbacks().filter(|fewer| fewer.export))
    }

    /// Maps memory that has the `wanted` abilities, or else the first of `fallbacks` that the driver accepts.
    /// The error is that of the last, which the abilities had the least part in.
    fn map_first_of(
        &mut self,
        part: Range<usize>,
        wanted: Abilities,
        fallbacks: impl Iterator<Item = Abilities> + Clone,
    ) -> Result<()> {
        let mut may_repeat = true;
        loop {
            let (mut outcome, mut abilities) = (self.map_with(&part, wanted), wanted);
            let mut was_short = false;
            for fewer in fallbacks.clone() {
                let Err(refusal) = &outcome else { break };
                was_short |= refusal.is_out_of_memory();
                (outcome, abilities) = (self.map_with(&part, fewer), fewer);
            }
            outcome?;
            if !was_short {
                if abilities != wanted {
                    self.peers.keep_to(abilities);
                }
                return Ok(());
            }
            // A lack of memory passes, so it is not remembered. It may even have passed between two of the tries,
            // so they are repeated once.
            // SAFETY: the part was mapped just now, and nobody has seen it.
            if !mem::take(&mut may_repeat) || unsafe { self.unmap(part.start) }.is_err() {
                return Ok(());
            }
        }
    }

    fn map_with(&mut self, part: &Range<usize>, abilities: Abilities) -> Result<()> {
        self.place(part.start, Physical::new(self.peers.owner(), part.len(), abilities)?.into())
    }

    /// [`Self::map`] with memory that has been exported.
    #[cfg(target_os = "linux")]
    pub(crate) fn import(&mut self, part: Range<usize>, from: std::os::fd::BorrowedFd<'_>) -> Result<()> {
        self.place(part.start, Physical::import(self.peers.owner(), from, part.len())?.into())
    }

    /// A descriptor for all of the mapping that starts at `offset`.
    #[cfg(target_os = "linux")]
    pub(crate) fn export(&self, offset: usize) -> Result<std::os::fd::OwnedFd> {
        self.mapped[&offset].export()
    }

    pub(crate) fn memory_at(&self, offset: usize) -> &Arc<Physical> {
        &self.mapped[&offset]
    }

    /// Maps memory at unused offsets. It may be mapped elsewhere too.
    pub(crate) fn place(&mut self, offset: usize, memory: Arc<Physical>) -> Result<()> {
        let part = offset..offset + memory.len();
        let before = self.mapped.range(..part.end).next_back();
        let is_clear = before.is_none_or(|(offset, memory)| offset + memory.len() <= part.start);
        assert!(is_clear && part.end <= self.len, "{part:x?} is not an unused part of the range");
        // SAFETY: the part is ours and unused, as was checked above, and the memory has its length.
        unsafe { self.peers.map(self.base + offset as u64, &memory) }?;
        self.mapped.insert(offset, memory);
        Ok(())
    }

    /// Removes the mapping that starts at `offset`, if there is one, and gives its memory. A failure changes nothing.
    ///
    /// # Safety
    /// No queued work uses it: unmapping does not wait.
    pub(crate) unsafe fn unmap(&mut self, offset: usize) -> Result<Option<Arc<Physical>>> {
        let Some(memory) = self.mapped.get(&offset) else { return Ok(None) };
        // SAFETY: it is one whole mapping, and the rest is the caller's promise.
        unsafe { self.peers.unmap(self.base + offset as u64, memory.len()) }?;
        Ok(self.mapped.remove(&offset))
    }

    /// # Safety
    /// As for [`Self::unmap`], of every mapping.
    pub(crate) unsafe fn unmap_all(&mut self) -> Result<()> {
        while let Some(all) = self.extent() {
            // SAFETY: the caller's promise.
            unsafe { self.unmap(all.start) }?;
        }
        Ok(())
    }
}

impl Drop for Mappings {
    fn drop(&mut self) {
        if self.mapped.is_empty() {
            // SAFETY: this is the range that `reserve` got, and nothing is mapped in it.
            let _ = unsafe { vmm::unreserve(self.peers.owner(), self.base, self.len) };
        }
    }
}

//! A pool's regions, laid out in one space of page numbers for the buddy to share out.
//!
//! Separate segments get an empty granule between them, so that no run of pages spans two.

use std::{collections::BTreeMap, ops::Range};

use hashbrown::HashMap;

use super::class::PAGE;
use crate::{
    buddy::{Buddy, MAX_UNITS},
    memory::Region,
    os::GRANULE,
};

pub(super) const GRANULE_PAGES: usize = GRANULE / PAGE;
/// The bytes that the space can number.
pub(crate) const MAX_SPAN: usize = MAX_UNITS * PAGE;

/// What a page belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    /// It is free, or inside a run.
    None,
    Slab(u32),
    /// It is the first of a block of this many pages.
    Run(u32),
}

#[derive(Default)]
struct Granule {
    host: usize,
    device: u64,
    /// Made on first use, so that the inside of a large block costs nothing.
    owners: Option<Box<[Owner; GRANULE_PAGES]>>,
}

struct Placed {
    region: Region,
    /// It is on its way back to the source. Its pages are taken and its place is kept.
    withdrawn: bool,
}

pub(super) struct Space {
    pub(super) pages: Buddy,
    /// As [`Source::span`](crate::memory::Source::span).
    span: Option<usize>,
    /// By first page.
    regions: BTreeMap<usize, Placed>,
    granules: Vec<Granule>,
    /// From `host / GRANULE` to an index into `granules`.
    by_address: HashMap<usize, usize>,
}

fn pages_of(first: usize, region: &Region) -> Range<usize> {
    first..first + region.len / PAGE
}

impl Space {
    pub(super) fn new(span: Option<usize>) -> Self {
        let (regions, granules, by_address) = Default::default();
        Self { pages: Buddy::new(), span, regions, granules, by_address }
    }

    pub(super) fn address(&self, page: usize) -> usize {
        self.granules[page / GRANULE_PAGES].host + page % GRANULE_PAGES * PAGE
    }

    pub(super) fn page(&self, address: usize) -> Option<usize> {
        Some(self.by_address.get(&(address / GRANULE))? * GRANULE_PAGES + address % GRANULE / PAGE)
    }

    pub(super) fn device_address(&self, address: usize) -> Option<u64> {
        Some(self.granules[self.page(address)? / GRANULE_PAGES].device + (address % GRANULE) as u64)
    }

    pub(super) fn owner(&self, page: usize) -> Owner {
        let owners = self.granules[page / GRANULE_PAGES].owners.as_ref();
        owners.map_or(Owner::None, |owners| owners[page % GRANULE_PAGES])
    }

    pub(super) fn set_owner(&mut self, page: usize, owner: Owner) {
        let owners = &mut self.granules[page / GRANULE_PAGES].owners;
        owners.get_or_insert_with(|| Box::new([Owner::None; GRANULE_PAGES]))[page % GRANULE_PAGES] = owner;
    }

    /// The pages of the run that starts at `page`.
    pub(super) fn run_at(&self, page: usize) -> Option<Range<usize>> {
        let Owner::Run(len) = self.owner(page) else { return None };
        Some(page..page + len as usize)
    }

    /// The pages of the run that `page` is in.
    pub(super) fn run_around(&self, page: usize) -> Option<Range<usize>> {
        let marked = (0..=page / GRANULE_PAGES).rev().filter(|&index| self.granules[index].owners.is_some());
        let pages = marked.flat_map(|index| (index * GRANULE_PAGES..(index + 1) * GRANULE_PAGES).rev());
        let first =
            pages.skip_while(|&other| other > page).find(|&other| self.owner(other) != Owner::None)?;
        self.run_at(first).filter(|run| run.contains(&page))
    }

    /// The regions in use, with their pages.
    pub(super) fn regions(&self) -> impl Iterator<Item = (Range<usize>, Region)> {
        let present = self.regions.iter().filter(|(_, placed)| !placed.withdrawn);
        present.map(|(&first, placed)| (pages_of(first, &placed.region), placed.region))
    }

    /// The regions with no block in them.
    pub(super) fn idle_regions(&self) -> impl Iterator<Item = (Range<usize>, Region)> {
        self.regions().filter(|(pages, _)| self.pages.is_free(pages))
    }

    /// The ranges of pages where a new region could lie.
    pub(super) fn vacancies(&self) -> impl Iterator<Item = Range<usize>> {
        let gap = if self.span.is_some() { 0 } else { GRANULE_PAGES };
        let end = self.span.unwrap_or(MAX_SPAN) / PAGE;
        let taken = self.regions.iter().map(|(&first, placed)| pages_of(first, &placed.region));
        let bounds = taken.map(move |pages| (pages.start.saturating_sub(gap), pages.end + gap));
        let mut start = 0;
        let between = move |(end, next)| std::mem::replace(&mut start, next)..end;
        bounds.chain([(end, end)]).map(between).filter(|vacancy| !vacancy.is_empty())
    }

    /// Puts a region in a vacancy, or a withdrawn one back, with all its pages free.
    pub(super) fn insert(&mut self, first: usize, region: Region) {
        let pages = pages_of(first, &region);
        if self.granules.len() < pages.end / GRANULE_PAGES {
            self.granules.resize_with(pages.end / GRANULE_PAGES, Granule::default);
        }
        for (index, offset) in (first / GRANULE_PAGES..).zip((0..region.len).step_by(GRANULE)) {
            let (host, device) = (region.host + offset, region.device + offset as u64);
            self.granules[index] = Granule { host, device, owners: None };
            self.by_address.insert(host / GRANULE, index);
        }
        self.regions.insert(first, Placed { region, withdrawn: false });
        self.pages.cover(pages.end);
        self.pages.free(pages);
    }

    /// Takes an idle region out of use. Its addresses are forgotten now, because once the source
    /// has them back, another thread may be given them before [`Self::remove`] is called.
    pub(super) fn withdraw(&mut self, first: usize, region: Region) {
        let was_idle = self.pages.claim(pages_of(first, &region));
        debug_assert!(was_idle);
        for host in (region.host..region.host + region.len).step_by(GRANULE) {
            if let Some(index) = self.by_address.remove(&(host / GRANULE)) {
                self.granules[index] = Granule::default();
            }
        }
        self.regions.insert(first, Placed { region, withdrawn: true });
    }

    /// Vacates the place of a withdrawn region.
    pub(super) fn remove(&mut self, first: usize) {
        self.regions.remove(&first);
    }
}

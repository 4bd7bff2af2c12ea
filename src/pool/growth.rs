//! Takes memory from the source, and gives it back.

use std::{alloc::Layout, ops::Range, sync::Arc};

use super::{
    Pool,
    central::Central,
    class::{PAGE, Shape},
    space::GRANULE_PAGES,
    sync::{MutexGuard, lock},
};
use crate::{
    Error, Result,
    source::{GRANULE, Region, os},
};

/// A pool grows by half of what it holds, up to this, unless one block needs more.
const MAX_STEP: usize = 128 << 20;
/// Within one address range, memory is mapped and released in pieces of at most this.
const MAX_MAPPING: usize = 32 << 20;

/// New memory for a request: `needed` bytes will do, and `wanted` put the next growth off.
#[derive(Clone, Copy)]
struct Plan {
    first_page: usize,
    needed: usize,
    wanted: usize,
}

/// Bytes that count against a pool's limit, and in its `reserved`, until this is dropped.
#[derive(Debug)]
pub(crate) struct Charge {
    pool: Arc<Pool>,
    bytes: usize,
}

impl Charge {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if let Ok(mut central) = self.pool.central() {
            central.reserved -= self.bytes;
            central.charged -= self.bytes;
            self.pool.refund(self.bytes);
        }
    }
}

impl Pool {
    /// Has an empty pool take `bytes` from the source now, as far as whole granules fit its limit.
    pub(crate) fn reserve(&self, bytes: usize) -> Result<()> {
        let _growing = lock(&self.growing);
        let plan = {
            let central = self.central()?;
            let bytes = bytes.min(self.room(&central)).next_multiple_of(GRANULE);
            self.plan(&central, bytes).ok_or_else(|| self.limit_reached(&central, bytes))?
        };
        self.grow(plan, |_| Some(())).map(drop)
    }

    /// Counts memory that the caller takes from the same device against the limit.
    pub(crate) fn charge(self: &Arc<Self>, bytes: usize) -> Result<Charge> {
        let attempt = || {
            let _growing = lock(&self.growing);
            let central = self.central()?;
            if bytes > self.limit - central.reserved {
                return Err(self.limit_reached(&central, bytes));
            }
            drop(central);
            self.admit(bytes)?;
            let mut central = lock(&self.central);
            central.reserved += bytes;
            central.charged += bytes;
            Ok(Charge { pool: self.clone(), bytes })
        };
        self.insist(bytes, attempt).inspect_err(|error| self.record(error.clone()))
    }

    /// Gives back everything that holds no live block, and says how many bytes that was.
    pub(crate) fn trim(&self) -> usize {
        self.wait_for_all();
        let Ok(()) = self.central().map(|mut central| central.reclaim_caches()) else { return 0 };
        if let Some(staging) = self.staging.get() {
            staging.release();
        }
        let releasing = lock(&self.releasing);
        let released = self.release_idle(&releasing, |_| Some(usize::MAX));
        if self.source.is_pageable() {
            self.discard_free_pages(&releasing);
        }
        released
    }

    /// Finds a block that the pool has no free room for.
    pub(super) fn take_with_growth(&self, layout: Layout) -> Result<usize> {
        let shape = Shape::of(layout);
        self.insist(shape.footprint(), || {
            let _growing = lock(&self.growing);
            // It repeats only if another thread took the free pages that the new ones were to extend.
            loop {
                let mut central = self.central()?;
                if let Some(address) = central.blocks.take(shape) {
                    return Ok(address);
                }
                let plan = self
                    .plan_for(&central, shape)
                    .ok_or_else(|| self.limit_reached(&central, layout.size()))?;
                drop(central);
                if let Some(address) = self.grow(plan, |central| central.blocks.take(shape))? {
                    return Ok(address);
                }
            }
        })
    }

    /// Lengthens the run at `address` by mapping memory right after it, where the source can.
    pub(super) fn extend_run(&self, address: usize, size: usize) -> Option<()> {
        self.source.span()?;
        let plan = |central: &Central| {
            let (space, run) = (&central.blocks.space, central.blocks.run(address)?);
            let edge =
                Some(space.pages.run_end(run.end)).filter(|edge| edge.is_multiple_of(GRANULE_PAGES))?;
            let vacancy = space.vacancies().find(|vacancy| vacancy.start == edge)?;
            self.plan_in(central, vacancy, size.saturating_sub((edge - run.start) * PAGE))
        };
        // Most runs have a neighbour, and need not queue behind a growing thread to learn that.
        plan(&lock(&self.central))?;
        let _growing = lock(&self.growing);
        let plan = plan(&lock(&self.central))?;
        self.grow(plan, |central| central.blocks.resize(address, size)).ok()?
    }

    /// Repeats `attempt` after each way of making room for `bytes`, the cheapest first.
    fn insist<T>(&self, bytes: usize, attempt: impl Fn() -> Result<T>) -> Result<T> {
        let central = self.central()?;
        if bytes > self.limit - central.charged {
            return Err(self.limit_reached(&central, bytes));
        }
        let ticket = central.waiting.next_ticket();
        drop(central);
        if let Ok(done) = attempt() {
            return Ok(done);
        }
        let mut waited = Ok(());
        loop {
            self.collect();
            let mut central = lock(&self.central);
            central.reclaim_caches();
            // Asked before the attempt, because another thread may free the last of them after it.
            let may_wait = !central.waiting.fronts(ticket).is_empty();
            drop(central);
            let outcome = attempt().or_else(|refusal| self.release_for(bytes, refusal, &attempt));
            if outcome.is_ok() || !may_wait {
                return outcome;
            }
            waited?;
            waited = self.wait_for_one(ticket).map(drop);
        }
    }

    /// Gives idle regions back and repeats `attempt`, for as long as that can help.
    fn release_for<T>(&self, bytes: usize, mut refusal: Error, attempt: impl Fn() -> Result<T>) -> Result<T> {
        // Held across the attempts, so that none fails for pages that a `trim` has in hand.
        let releasing = lock(&self.releasing);
        loop {
            let released =
                self.release_idle(&releasing, |central| self.worth_releasing(central, bytes, &refusal));
            match attempt() {
                Err(again) if released != 0 => refusal = again,
                outcome => return outcome,
            }
        }
    }

    /// How many idle bytes to give back for a refused request. None if even all would not do,
    /// because what was reserved should stay so.
    pub(super) fn worth_releasing(&self, central: &Central, bytes: usize, refusal: &Error) -> Option<usize> {
        let idle: usize = central.blocks.space.idle_regions().map(|(_, region)| region.len).sum();
        let missing = match *refusal {
            Error::NotEnoughMemory { requested, free, .. } => requested.saturating_sub(free),
            _ => bytes.saturating_sub(self.room(central)),
        };
        // With room under the limit, it is the system or the address range that is short.
        (missing <= idle).then_some(if missing == 0 { idle } else { missing })
    }

    /// The whole granules that are left under the limit.
    fn room(&self, central: &Central) -> usize {
        (self.limit - central.reserved) / GRANULE * GRANULE
    }

    /// New memory for a block. In one address range, that may continue the free run at its edge.
    fn plan_for(&self, central: &Central, shape: Shape) -> Option<Plan> {
        let (space, bytes) = (&central.blocks.space, shape.footprint());
        if self.source.span().is_none() {
            // A whole number of such blocks, so that a series of them leaves no useless ends.
            let plan = self.plan(central, bytes)?;
            return Some(Plan { wanted: (plan.wanted / bytes * bytes).next_multiple_of(GRANULE), ..plan });
        }
        let mut runs = space.pages.free_runs().peekable();
        space.vacancies().find_map(|vacancy| {
            while runs.next_if(|run| run.end < vacancy.start).is_some() {}
            let touching = runs.peek().filter(|run| run.end == vacancy.start);
            let start =
                touching.map_or(vacancy.start, |run| run.start).next_multiple_of(shape.align.div_ceil(PAGE));
            let missing = bytes.saturating_sub((vacancy.start - start) * PAGE);
            self.plan_in(central, vacancy, missing)
        })
    }

    fn plan(&self, central: &Central, bytes: usize) -> Option<Plan> {
        central.blocks.space.vacancies().find_map(|vacancy| self.plan_in(central, vacancy, bytes))
    }

    fn plan_in(&self, central: &Central, vacancy: Range<usize>, bytes: usize) -> Option<Plan> {
        let most = self.room(central).min(vacancy.len() * PAGE);
        let needed = bytes.next_multiple_of(GRANULE);
        let step = ((central.reserved - central.charged) / 2).min(MAX_STEP).next_multiple_of(GRANULE);
        (needed <= most).then(|| Plan { first_page: vacancy.start, needed, wanted: step.clamp(needed, most) })
    }

    /// Adds memory, and runs `then` before any other thread can take it. The caller has held
    /// `growing` since it made the plan, so the vacancy and the room are still there.
    fn grow<T>(&self, plan: Plan, then: impl FnOnce(&mut Central) -> Option<T>) -> Result<Option<T>> {
        let mut regions = Vec::new();
        let mut outcome = self.acquire(plan.first_page, plan.wanted, &mut regions);
        let acquired = |regions: &[Region]| regions.iter().map(|region| region.len).sum::<usize>();
        let so_far = acquired(&regions);
        if outcome.is_err() && plan.needed < plan.wanted {
            outcome = self.acquire(
                plan.first_page + so_far / PAGE,
                plan.needed.saturating_sub(so_far),
                &mut regions,
            );
        }
        let count = regions.len();
        if outcome.is_err() {
            // SAFETY: nobody has seen these regions. One that the source will not take back stays.
            while regions.pop_if(|region| unsafe { self.release(region) }.is_ok()).is_some() {}
        }
        let mut central = lock(&self.central);
        central.driver_allocations += count;
        central.reserved += acquired(&regions);
        let mut page = plan.first_page;
        for region in regions {
            central.blocks.space.insert(page, region);
            page += region.len / PAGE;
        }
        outcome.map(|()| then(&mut central))
    }

    /// Appends the regions for `bytes` at `first_page`, as far as the source gives them.
    fn acquire(&self, first_page: usize, bytes: usize, regions: &mut Vec<Region>) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        self.admit(bytes)?;
        let piece = if self.source.span().is_some() { MAX_MAPPING } else { bytes };
        for done in (0..bytes).step_by(piece) {
            // SAFETY: this is whole granules of a vacancy, which only the holder of `growing` fills.
            let region = unsafe { self.source.acquire(first_page * PAGE + done, piece.min(bytes - done)) };
            regions.push(region.inspect_err(|_| self.refund(bytes - done))?);
        }
        Ok(())
    }

    /// # Safety
    /// As [`Source::release`](crate::source::Source::release).
    pub(super) unsafe fn release(&self, region: &Region) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.source.release(region) }.inspect(|()| self.refund(region.len))
    }

    /// Gives back idle regions, the highest first, until they make up the bytes that `goal` names.
    /// Returns how many bytes went.
    pub(super) fn release_idle(
        &self,
        _releasing: &MutexGuard<'_, ()>,
        goal: impl FnOnce(&Central) -> Option<usize>,
    ) -> usize {
        let mut central = lock(&self.central);
        let Some(goal) = goal(&central) else { return 0 };
        let mut idle: Vec<_> = central.blocks.space.idle_regions().collect();
        let (mut leaving, mut bytes) = (Vec::new(), 0);
        while let Some((pages, region)) = idle.pop().filter(|_| bytes < goal) {
            central.blocks.space.withdraw(pages.start, region);
            leaving.push((pages.start, region));
            bytes += region.len;
        }
        drop(central);
        for (first_page, region) in leaving {
            // SAFETY: it had no live, cached or waiting block, and is withdrawn, so it gets none.
            let released = self.or_record(unsafe { self.release(&region) });
            let mut central = lock(&self.central);
            if released.is_some() {
                central.blocks.space.remove(first_page);
                central.reserved -= region.len;
            } else {
                central.blocks.space.insert(first_page, region);
                bytes -= region.len;
            }
        }
        bytes
    }

    /// Gives back the RAM behind free pages. They are taken meanwhile, so the lock need not be held.
    fn discard_free_pages(&self, _releasing: &MutexGuard<'_, ()>) {
        let runs: Vec<_> = lock(&self.central).blocks.space.pages.free_runs().collect();
        for pages in runs {
            let mut central = lock(&self.central);
            if central.blocks.space.pages.claim(pages.clone()) {
                let addresses = central.blocks.addresses(pages.clone());
                drop(central);
                // SAFETY: the source is pageable, and these pages are ours and hold no block.
                unsafe { os::discard(addresses.start, addresses.len()) };
                lock(&self.central).blocks.space.pages.free(pages);
            }
        }
    }

    fn admit(&self, bytes: usize) -> Result<()> {
        self.budget.as_ref().map_or(Ok(()), |budget| budget.admit(bytes, self.restraint))
    }

    fn refund(&self, bytes: usize) {
        if let Some(budget) = &self.budget {
            budget.refund(bytes);
        }
    }

    pub(super) fn limit_reached(&self, central: &Central, requested: usize) -> Error {
        let in_use = central.in_use() + central.charged;
        Error::LimitReached { requested, in_use, reserved: central.reserved, limit: self.limit }
    }
}

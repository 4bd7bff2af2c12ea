//! Takes memory from the source, within the limit and the budget.

use std::{alloc::Layout, fmt, mem, ops::Range, sync::Arc};

use super::{
    Pool,
    central::Central,
    class::{PAGE, Shape},
    local::PoolId,
    space::GRANULE_PAGES,
    sync::{Mutex, lock},
};
use crate::{
    budget::Budget,
    error::{Error, Result},
    memory::Region,
    os::GRANULE,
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
pub(crate) struct Charge {
    pool: PoolId,
    central: Arc<Mutex<Central>>,
    budget: Option<Budget>,
    bytes: usize,
}

impl Charge {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Lets go of the pool, and leaves the bytes counted.
    pub(super) fn keep(mut self) -> usize {
        mem::take(&mut self.bytes)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if !self.pool.is_inherited() {
            lock(&self.central).uncharge(self.bytes);
            self.budget.iter().for_each(|budget| budget.refund(self.bytes));
        }
    }
}

impl fmt::Debug for Charge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Charge").field(&self.bytes).finish()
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
    pub(crate) fn charge(&self, bytes: usize) -> Result<Charge> {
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
            Ok(Charge { pool: self.id, central: self.central.clone(), budget: self.budget.clone(), bytes })
        };
        self.insist(bytes, attempt).inspect_err(|error| self.record(error.clone()))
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
        // Orphans come last, since the wait for them ends any capture in the context.
        self.insist_within(bytes, &attempt).or_else(|refusal| match self.release_orphans() {
            None => Err(refusal),
            Some(_) => self.insist_within(bytes, &attempt),
        })
    }

    /// As [`Self::insist`], with only the pool's own memory to make room from.
    fn insist_within<T>(&self, bytes: usize, attempt: impl Fn() -> Result<T>) -> Result<T> {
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

    /// The whole granules that are left under the limit.
    pub(super) fn room(&self, central: &Central) -> usize {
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

    fn admit(&self, bytes: usize) -> Result<()> {
        self.budget.as_ref().map_or(Ok(()), |budget| budget.admit(bytes, self.restraint))
    }

    pub(super) fn refund(&self, bytes: usize) {
        if let Some(budget) = &self.budget {
            budget.refund(bytes);
        }
    }

    pub(super) fn limit_reached(&self, central: &Central, requested: usize) -> Error {
        let in_use = central.in_use() + central.charged;
        Error::LimitReached { requested, in_use, reserved: central.reserved, limit: self.limit }
    }
}

//! What a pool tries for a request that its free pages cannot hold, the cheapest first:
//!
//! 1. other threads' slabs, runs in the transfer caches, empty slabs, and blocks whose fences have passed;
//! 2. growing, after giving back what it would then hold beyond its share if that needs no wait. A stream first
//!    borrows another's freed block if many are waiting, and any such block if growing is refused;
//! 3. emptying every thread's cache;
//! 4. giving back idle regions, to grow in their place;
//! 5. having the other pools on its budget give back theirs;
//! 6. waiting for the GPU to finish with any one freed block, and then again from step 3;
//! 7. waiting for the context, to release dropped heaps and pools whose release was put off.

use std::{alloc::Layout, cell::Cell, ptr, sync::Arc};

use super::{Growth, orphans};
use crate::{
    alloc::{
        memory::budget::Tenant,
        pool::{
            deferred::{Effort, Lenders},
            placement::{Central, Shape, Spare},
            sync::lock,
        },
    },
    error::{Error, Result},
    sys::os::GRANULE,
};

/// Whom a block is for.
#[derive(Clone, Copy)]
pub(in crate::alloc::pool) enum Taker<'a> {
    /// The CPU or a graph. Its work is in no order with any other, so it can borrow nothing.
    Unordered,
    /// A stream, and the place for the fences of what it borrows.
    Stream(u64, &'a Cell<Lenders>),
}

impl Taker<'_> {
    fn borrow(self, lend: impl FnOnce(u64) -> Option<(usize, Lenders)>) -> Option<usize> {
        let Self::Stream(stream, place) = self else { return None };
        let (address, lenders) = lend(stream)?;
        place.set(lenders);
        Some(address)
    }
}

/// What an attempt must find room for.
#[derive(Clone, Copy)]
pub(super) enum Need {
    /// Free pages beside the new ones may make up part of it.
    Run(Shape),
    Bytes(usize),
}

impl Need {
    fn size(self) -> usize {
        match self {
            Self::Run(Shape { size, .. }) | Self::Bytes(size) => size,
        }
    }

    /// How much of the new memory that it takes is beyond the limit.
    fn beyond_limit(self, central: &Central) -> usize {
        let new_bytes = match self {
            Self::Run(run) => central.plan(run).needed,
            Self::Bytes(bytes) => bytes,
        };
        new_bytes.saturating_sub(central.room())
    }
}

impl Growth {
    /// Finds a block that the thread's cache, its shard and the free pages did not have.
    pub(in crate::alloc::pool) fn find_room(
        &self,
        layout: Layout,
        shard: usize,
        taker: Taker<'_>,
    ) -> Result<usize> {
        let (caches, shape) = (&self.caches, Shape::of(layout));
        if let Some(reclaimed) = caches.keep_reclaimed() {
            // A pool that stays full refuses often, and knows without trying that no step would help.
            let is_full = self.deferred.is_empty() && caches.central().is_full(shape.run());
            match caches.take_from_anyone(shape, shard) {
                Some(address) => return Ok(address),
                None if is_full => {
                    reclaimed.renew();
                    return Err(self.limit_reached(layout.size()));
                }
                None => {}
            }
        }
        self.with_room(Need::Run(shape.run()), || {
            let spare = || taker.borrow(|stream| self.deferred.lend_spare(stream, shape));
            if let Some(address) = self.take_unused(shape, shard).or_else(spare) {
                return Ok(address);
            }
            // A stream's request has just queued work or soon will, so the GPU would seldom be idle for long enough.
            if matches!(taker, Taker::Unordered) || !self.source.release_waits {
                self.shed_surplus(shape.run());
            }
            let grown = self.grow_for(layout, shard).inspect(|_| caches.review_allowance());
            grown.or_else(|refusal| {
                taker.borrow(|stream| self.deferred.lend_any(stream, shape)).ok_or(refusal)
            })
        })
    }

    /// Step 1. Blocks that other threads free meanwhile cannot keep it going.
    fn take_unused(&self, shape: Shape, shard: usize) -> Option<usize> {
        let (take, ticket) = (|| self.caches.take_from_anyone(shape, shard), self.deferred.next_ticket());
        let mut block = take();
        while block.is_none() && self.deferred.has_batch_before(ticket) && self.collect(Effort::SEARCH) {
            block = take();
        }
        block.or_else(|| self.caches.take_from_spares(shape, shard))
    }

    /// Has an empty pool take `bytes` from the source now, as far as whole granules fit its limit.
    pub(in crate::alloc::pool) fn reserve(&self, bytes: usize) -> Result<()> {
        let bytes = bytes.min(self.caches.central().room()).next_multiple_of(GRANULE);
        let outcome = self.with_room(Need::Bytes(bytes), || self.secure(bytes));
        self.caches.resume_caching();
        outcome
    }

    /// Repeats `attempt` after each of the steps from 3 on.
    pub(super) fn with_room<T>(&self, need: Need, attempt: impl Fn() -> Result<T>) -> Result<T> {
        // Orphans come last, since they need a wait for the whole context.
        self.with_pooled_room(need, &attempt).or_else(|refusal| {
            let is_at_limit = matches!(refusal, Error::LimitReached { .. });
            let could_help =
                |owner: &Self| owner.id == self.id || (!is_at_limit && owner.budget.is(&self.budget));
            match orphans::release(could_help, true) {
                None => Err(refusal),
                Some(_) => self.with_pooled_room(need, &attempt),
            }
        })
    }

    fn with_pooled_room<T>(&self, need: Need, attempt: &impl Fn() -> Result<T>) -> Result<T> {
        let refunds = self.deferred.refunds();
        if need.size() > self.limit - self.caches.central().charged.saturating_sub(refunds) {
            return Err(self.limit_reached(need.size()));
        }
        let ticket = self.deferred.next_ticket();
        if let Ok(done) = attempt() {
            return Ok(done);
        }
        let _reclaimed = self.caches.reclaim();
        let mut waited = Ok(());
        loop {
            self.collect(Effort::SEARCH);
            // Asked before the attempt, because another thread may free the last of them after it.
            let may_wait = self.deferred.has_batch_before(ticket);
            let outcome = attempt()
                .or_else(|refusal| self.with_own_idle(need, refusal, attempt))
                .or_else(|refusal| self.with_others_idle(need, refusal, attempt));
            if outcome.is_ok() || !may_wait {
                return outcome;
            }
            waited?;
            waited = self.deferred.wait_for_one(ticket);
        }
    }

    /// Gives idle regions back and repeats `attempt`, for as long as that can help. None go if even all would
    /// not do, because what was reserved should stay so.
    fn with_own_idle<T>(
        &self,
        need: Need,
        mut refusal: Error,
        attempt: &impl Fn() -> Result<T>,
    ) -> Result<T> {
        // Held across the attempts, so that none fails for pages that a `trim` has in hand.
        let releasing = lock(&self.releasing);
        loop {
            let mut central = self.caches.central();
            let goal = match missing(&refusal, need.beyond_limit(&central)) {
                // With room under the limit, it is the system that is short, by an unknown amount.
                0 => usize::MAX,
                missing if central.has_idle(missing) => missing,
                _ => 0,
            };
            drop(central);
            let released = self.release_idle(&releasing, goal, &Spare::Nothing);
            match attempt() {
                Err(again) if released != 0 => refusal = again,
                outcome => return outcome,
            }
        }
    }

    /// Has the other pools give back idle regions and repeats `attempt`, for as long as that can help. It holds
    /// none of this pool's locks meanwhile, since one of them may be doing the same.
    fn with_others_idle<T>(
        &self,
        need: Need,
        mut refusal: Error,
        attempt: &impl Fn() -> Result<T>,
    ) -> Result<T> {
        while refusal.is_out_of_memory() && !matches!(refusal, Error::LimitReached { .. }) {
            let missing = missing(&refusal, need.size()).max(1);
            let mut others = self.budget.tenants();
            others.retain(|other| !ptr::addr_eq(Arc::as_ptr(other), self));
            let mut others: Vec<_> = others.into_iter().map(|other| (other.idle(), other)).collect();
            let idle: usize = others.iter().map(|(idle, _)| idle).sum();
            if idle == 0 || (matches!(refusal, Error::NotEnoughMemory { .. }) && idle + self.idle() < missing)
            {
                break;
            }
            // The idlest first, so that few pools are disturbed.
            others.sort_unstable_by_key(|(idle, _)| *idle);
            let mut released = 0;
            while let Some((_, other)) = others.pop().filter(|(idle, _)| released < missing && *idle != 0) {
                released += other.give_back(missing - released);
            }
            match attempt().or_else(|again| self.with_own_idle(need, again, attempt)) {
                Err(again) if released != 0 => refusal = again,
                outcome => return outcome,
            }
        }
        Err(refusal)
    }
}

/// How many bytes a refusal says are missing, if it says.
fn missing(refusal: &Error, otherwise: usize) -> usize {
    match *refusal {
        Error::NotEnoughMemory { requested, free, .. } => requested.saturating_sub(free),
        _ => otherwise,
    }
}

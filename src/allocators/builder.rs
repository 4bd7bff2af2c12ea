//! Chooses a pool's source, budget and limit.

use std::sync::Arc;

use super::{ManagedAlloc, SharedPool};
use crate::{
    budget::{Budget, Restraint},
    device::Device,
    driver::memory::{Advice, Location},
    error::{Error, Result},
    memory::{self, HostRange, HostSegments, Managed, Refusing, Source},
    os::GRANULE,
    pool::{Config, MAX_SPAN, Pool},
};

/// An arena reserves this many times its limit in addresses, so that its holes seldom block it.
const SPAN_FACTOR: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::enum_variant_names, reason = "the allocators' macro finds them by name")]
pub(super) enum Kind {
    PinnedAlloc,
    ManagedAlloc,
    DeviceArenaAlloc,
}

/// When a handoff moves managed pages ahead of their use, instead of leaving that to page faults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Prefetch {
    /// To the GPU in `into_device`, and back in `into_host`.
    #[default]
    BothWays,
    /// Only to the GPU: for results of which the CPU reads little.
    ToDevice,
    /// Never: for data of which kernels touch little.
    Never,
}

/// The options of a new allocator, from its `builder`.
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until `build` is called"]
pub struct Builder<A> {
    device: Device,
    kind: Kind,
    wrap: fn(Arc<SharedPool>) -> A,
    limit: Option<usize>,
    reserve: usize,
    preferred_location: Option<Location>,
    read_mostly: bool,
    prefetch: Prefetch,
}

impl<A> Builder<A> {
    pub(super) fn new(device: &Device, kind: Kind, wrap: fn(Arc<SharedPool>) -> A) -> Self {
        let capabilities = device.capabilities();
        let cpu_may_touch_managed = capabilities.managed_memory && capabilities.concurrent_managed_access;
        Self {
            device: device.clone(),
            kind: if kind == Kind::ManagedAlloc && !cpu_may_touch_managed { Kind::PinnedAlloc } else { kind },
            wrap,
            limit: None,
            reserve: 0,
            preferred_location: None,
            read_mostly: false,
            prefetch: Prefetch::default(),
        }
    }

    /// The most bytes that the pool may hold from the driver. It takes them in multiples of 2 MiB,
    /// so that is the smallest limit, and a remainder goes unused.
    ///
    /// The default is what is free at `build`, less a margin: of this process's RAM for pinned
    /// memory, and of the card otherwise. Such a pool also stops growing when other pools or
    /// programs have taken that room. A limit of your own lets managed memory oversubscribe the
    /// card. Pinned memory never goes beyond [`PinnedAlloc::pinnable`](super::PinnedAlloc::pinnable).
    pub fn limit(self, bytes: usize) -> Self {
        Self { limit: Some(bytes), ..self }
    }

    /// Takes this many bytes at `build`, so that a failure comes first. They go back only on
    /// `trim`, or to make room for a larger request.
    pub fn reserve(self, bytes: usize) -> Self {
        Self { reserve: bytes, ..self }
    }

    /// Makes the allocator.
    ///
    /// # Errors
    /// [`Error::LimitTooSmall`] or [`Error::ReserveAboveLimit`] for those options.
    /// [`Error::NotEnoughMemory`], [`Error::PinRefused`], [`Error::System`] or [`Error::Driver`] if
    /// the machine has no room for the pool or its reserve.
    pub fn build(self) -> Result<A> {
        let budget = match self.device.gpu("a pool").ok() {
            None if self.limit.is_some() => Budget::PageableApart,
            None => Budget::Pageable,
            Some(_) if self.kind == Kind::PinnedAlloc => Budget::Pinned,
            Some(context) => Budget::Card(context.clone()),
        };
        let limit = self.checked_limit(&budget)?;
        if self.reserve > MAX_SPAN {
            return Err(budget.shortage(self.reserve, budget.headroom()?));
        }
        let restraint = match (self.limit, &budget, self.kind) {
            (None, ..) | (_, Budget::Pinned, _) => Restraint::Headroom,
            (_, Budget::Card(_), Kind::ManagedAlloc) => Restraint::None,
            _ => Restraint::Free,
        };
        let pool = Pool::new(Config {
            source: self.source(limit, &budget)?,
            limit,
            restraint,
            budget: Some(budget),
            system_fence: true,
            device: self.device,
        });
        pool.reserve(self.reserve)?;
        Ok((self.wrap)(Arc::new(SharedPool::new(pool, self.prefetch))))
    }

    /// An allocator that has no memory, and gives `error` as the cause of every refusal.
    pub(super) fn refusing(self, error: Error) -> A {
        let pool = Pool::new(Config {
            source: Box::new(Refusing(error)),
            limit: usize::MAX,
            restraint: Restraint::None,
            budget: None,
            system_fence: true,
            device: self.device,
        });
        (self.wrap)(Arc::new(SharedPool::new(pool, self.prefetch)))
    }

    fn checked_limit(&self, budget: &Budget) -> Result<usize> {
        match self.limit {
            Some(limit) if limit < GRANULE => Err(Error::LimitTooSmall { limit, min: GRANULE }),
            Some(limit) if self.reserve > limit => {
                Err(Error::ReserveAboveLimit { reserve: self.reserve, limit })
            }
            Some(limit) => Ok(limit),
            None => {
                let (needed, limit) = (self.reserve.max(GRANULE), budget.headroom()? / GRANULE * GRANULE);
                if needed > limit { Err(budget.shortage(needed, limit)) } else { Ok(limit) }
            }
        }
    }

    fn source(&self, limit: usize, budget: &Budget) -> Result<Box<dyn Source>> {
        let span = || -> Result<usize> {
            let bytes = limit.min(budget.capacity()?).next_multiple_of(GRANULE);
            Ok(MAX_SPAN.min(SPAN_FACTOR * bytes))
        };
        let capabilities = self.device.capabilities();
        Ok(match (self.device.gpu("a pool").ok(), self.kind) {
            (Some(context), Kind::PinnedAlloc) => memory::pinned(context, capabilities),
            (Some(context), Kind::ManagedAlloc) => {
                let advice = self.preferred_location.map(Advice::Prefer).into_iter();
                let advice = advice.chain(self.read_mostly.then_some(Advice::ReadMostly)).collect();
                Box::new(Managed { context: context.clone(), advice })
            }
            (Some(context), Kind::DeviceArenaAlloc) => memory::arena(context, capabilities, span()?),
            (None, Kind::DeviceArenaAlloc) => match HostRange::reserve(span()?) {
                Ok(range) => Box::new(range),
                Err(_) => Box::new(HostSegments),
            },
            (None, _) => Box::new(HostSegments),
        })
    }
}

/// Policies for managed memory. They act on whole pages, so they are set for a pool and not for a
/// block. They change speed and never results, and do nothing where the backing is not managed.
impl Builder<ManagedAlloc> {
    /// Keeps pages there where it can, and lets the other side reach them over the bus.
    pub fn preferred_location(self, location: Location) -> Self {
        Self { preferred_location: Some(location), ..self }
    }

    /// Lets each reader keep a copy of a page. Writes become slow, as they invalidate the copies.
    pub fn read_mostly(self, read_mostly: bool) -> Self {
        Self { read_mostly, ..self }
    }

    /// When a handoff moves pages ahead of their use. The default is [`Prefetch::BothWays`].
    pub fn prefetch(self, prefetch: Prefetch) -> Self {
        Self { prefetch, ..self }
    }
}

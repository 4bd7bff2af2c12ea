//! A pool's dealings with the driver and its budget: growing, giving back, and what it tries before it refuses.
//!
//! No lock of the stock is held across a driver call.

mod charge;
mod growth;
mod orphans;
mod release;
mod shortage;
mod visits;

use std::sync::Arc;

pub(crate) use charge::Charge;
pub(super) use growth::out_of_numbers;
pub(crate) use orphans::{Charged, release_orphans};
pub(super) use shortage::Taker;
use visits::Visits;

use super::{
    Config,
    deferred::{Deferred, Effort},
    placement::Central,
    stock::{Stock, local::PoolId},
    sync::{BriefLock, Mutex},
};
use crate::{
    budget::{Budget, Restraint},
    device::Device,
    error::{Error, Result},
    memory::{Source, Terrain},
    os,
};

/// Charges, and other pools in need, may keep it after its pool has gone. It then holds no memory.
pub(super) struct Supply {
    pub(super) id: PoolId,
    pub(super) stock: Arc<Stock>,
    pub(super) deferred: Deferred,
    pub(super) device: Device,
    pub(super) source: Source,
    pub(super) limit: usize,
    budget: Budget,
    restraint: Restraint,
    /// Held while memory is added, so that two threads do not both grow the pool.
    growing: Mutex<()>,
    /// Held while memory is on its way out. That may wait for a kernel, so growth does not share it.
    /// It is taken before `growing`.
    releasing: Mutex<()>,
    visits: Visits,
    last_error: BriefLock<Option<Error>>,
}

impl Supply {
    pub(super) fn new(config: Config) -> Arc<Self> {
        let Config { device, source, limit, budget, restraint, system_fence } = config;
        let central = Central::new(limit, matches!(source.terrain, Terrain::Segments(_)));
        let stock = Arc::new(Stock::new(central, system_fence && os::can_fence_all_threads()));
        let supply = Arc::new(Self {
            id: PoolId::new(),
            deferred: Deferred::new(stock.clone()),
            stock,
            device,
            source,
            limit,
            budget,
            restraint,
            growing: Mutex::new(()),
            releasing: Mutex::new(()),
            visits: Visits::default(),
            last_error: BriefLock::new(None),
        });
        supply.budget.enrol(Arc::<Self>::downgrade(&supply));
        supply
    }

    /// Frees blocks whose fences have passed, and says whether there was one.
    #[inline]
    pub(super) fn collect(&self, effort: Effort) -> bool {
        !self.deferred.is_empty() && self.deferred.collect(effort, |error| self.record(error))
    }

    pub(super) fn last_error(&self) -> Option<Error> {
        self.last_error.lock().clone()
    }

    #[cold]
    pub(super) fn record(&self, error: Error) {
        if !self.id.is_inherited() {
            *self.last_error.lock() = Some(error);
        }
    }

    fn or_record<T>(&self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.record(error)).ok()
    }

    /// The caller holds none of the stock's locks.
    pub(super) fn limit_reached(&self, requested: usize) -> Error {
        let (in_use, _) = self.stock.read_usage();
        let Central { held, charged, .. } = *self.stock.central();
        Error::LimitReached {
            requested,
            in_use: in_use.min(held) + charged,
            reserved: held + charged,
            limit: self.limit,
        }
    }
}

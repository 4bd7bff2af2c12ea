//! Memory that others take from a pool's device, and that counts against its limit.

use std::{fmt, sync::Arc};

use super::{Supply, shortage::Need};
use crate::{error::Result, pool::sync::lock};

/// Bytes that count against a pool's limit, and in its `reserved`, until this is dropped.
pub(crate) struct Charge {
    supply: Arc<Supply>,
    bytes: usize,
}

impl Charge {
    pub(in crate::pool) fn new(supply: &Arc<Supply>, bytes: usize) -> Result<Self> {
        let attempt = || {
            let _growing = lock(&supply.growing);
            let central = supply.stock.central();
            let fits = bytes <= supply.limit - central.held - central.charged;
            drop(central);
            if !fits {
                return Err(supply.limit_reached(bytes));
            }
            supply.budget.promise(bytes, supply.restraint)?;
            supply.budget.take(bytes);
            supply.stock.central().charged += bytes;
            Ok(Self { supply: supply.clone(), bytes })
        };
        supply.with_room(Need::Bytes(bytes), attempt)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Moves `bytes` of it into a charge of their own.
    pub(crate) fn split_off(&mut self, bytes: usize) -> Self {
        self.bytes = self.bytes.checked_sub(bytes).expect("a charge has the bytes that are split off");
        Self { supply: self.supply.clone(), bytes }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if !self.supply.id.is_inherited() {
            self.supply.stock.central().charged -= self.bytes;
            self.supply.budget.refund_taken(self.bytes);
        }
    }
}

impl fmt::Debug for Charge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Charge").field(&self.bytes).finish()
    }
}

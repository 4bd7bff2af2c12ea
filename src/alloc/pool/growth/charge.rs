//! Memory that others take from a pool's device, and that counts against its limit.

use std::{fmt, sync::Arc};

use super::{Growth, shortage::Need};
use crate::{alloc::pool::sync::lock, error::Result};

/// Bytes that count against a pool's limit, and in its `reserved`, until this is dropped.
pub(crate) struct Charge {
    growth: Arc<Growth>,
    bytes: usize,
}

impl Charge {
    pub(in crate::alloc::pool) fn new(growth: &Arc<Growth>, bytes: usize) -> Result<Self> {
        let attempt = || {
            let _growing = lock(&growth.growing);
            let central = growth.caches.central();
            let fits = bytes <= growth.limit - central.held - central.charged;
            drop(central);
            if !fits {
                return Err(growth.limit_reached(bytes));
            }
            growth.budget.promise(bytes, growth.restraint)?;
            growth.budget.take(bytes);
            growth.caches.central().charged += bytes;
            Ok(Self { growth: growth.clone(), bytes })
        };
        growth.with_room(Need::Bytes(bytes), attempt)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Moves `bytes` of it into a charge of their own.
    pub(crate) fn split_off(&mut self, bytes: usize) -> Self {
        self.bytes = self.bytes.checked_sub(bytes).expect("a charge has the bytes that are split off");
        Self { growth: self.growth.clone(), bytes }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if !self.growth.id.is_inherited() {
            self.growth.caches.central().charged -= self.bytes;
            self.growth.budget.refund_taken(self.bytes);
        }
    }
}

impl fmt::Debug for Charge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Charge").field(&self.bytes).finish()
    }
}

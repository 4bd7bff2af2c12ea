//! Charged device memory whose owner has gone, but could not wait for the kernels that may still use it.
//!
//! CUDA refuses a wait for a context while one of its streams captures a graph. The memory then stays here,
//! counted against its pool, until a later call may wait. The list belongs to the process, because the pool
//! can be dropped during the same capture.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::{
    Charge, Pool,
    central::Central,
    sync::{self, lock},
};
use crate::{
    budget::Budget,
    driver::{self, Context},
    error::Result,
    memory::Backing,
};

/// Gives memory back to the driver. It runs once the context has been idle, and must not own the pool.
pub(crate) type Release = Box<dyn FnOnce() -> Result<()> + Send>;

struct Orphan {
    context: Context,
    release: Release,
    bytes: usize,
    central: Weak<sync::Mutex<Central>>,
    budget: Option<Budget>,
}

/// Never held across a driver call.
fn orphans() -> MutexGuard<'static, Vec<Orphan>> {
    static ORPHANS: Mutex<Vec<Orphan>> = Mutex::new(Vec::new());
    ORPHANS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Pool {
    /// Keeps `charges`, which are this pool's, until [`Self::release_orphans`] has run `release`.
    pub(crate) fn adopt(&self, context: &Context, charges: Vec<Charge>, release: Release) {
        let bytes = charges.into_iter().map(Charge::keep).sum();
        let (central, budget) = (Arc::downgrade(&self.central), self.budget.clone());
        orphans().push(Orphan { context: context.clone(), release, bytes, central, budget });
    }

    /// If this is an arena whose context has orphans, waits for that context and releases them all.
    /// Gives how many of their bytes were this pool's, or `None` if nothing was released.
    pub(crate) fn release_orphans(&self) -> Option<usize> {
        let is_arena = self.backing() == Backing::Device && !self.id.is_inherited();
        let context = self.device.context().filter(|_| is_arena)?;
        // Taken before the wait, which says nothing of the kernels of an orphan that comes during it.
        let due: Vec<_> = orphans().extract_if(.., |orphan| orphan.context.cudarc() == context).collect();
        // Any other failure has ended the context's kernels.
        if due.first()?.context.synchronize().is_err_and(|error| driver::is_from_a_capture(&error)) {
            orphans().extend(due);
            return None;
        }
        let mut own_bytes = 0;
        for Orphan { release, bytes, central, budget, .. } in due {
            self.or_record(release());
            if let Some(budget) = budget {
                budget.refund(bytes);
            }
            if let Some(central) = central.upgrade() {
                lock(&central).uncharge(bytes);
                own_bytes += if Arc::ptr_eq(&central, &self.central) { bytes } else { 0 };
            }
        }
        Some(own_bytes)
    }
}

//! Charged device memory whose owner has gone, but could not wait for the kernels that may still use it.
//!
//! CUDA refuses a wait for a context while one of its streams captures a graph. The memory then stays here,
//! counted against its pool, until a later call may wait. The list belongs to the process, because the pool
//! can be dropped during the same capture.

use std::{
    mem,
    sync::{Mutex, MutexGuard, PoisonError},
};

use super::{Charge, Supply};
use crate::{
    driver::{self, Context},
    error::Result,
    memory::Backing,
};

/// Gives memory back to the driver. It runs once the context has been idle, and must not own the pool.
pub(crate) type Release = Box<dyn FnOnce() -> Result<()> + Send>;

struct Orphan {
    context: Context,
    release: Release,
    charges: Vec<Charge>,
}

/// Never held across a driver call.
fn orphans() -> MutexGuard<'static, Vec<Orphan>> {
    static ORPHANS: Mutex<Vec<Orphan>> = Mutex::new(Vec::new());
    ORPHANS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Supply {
    /// Keeps `charges` until [`Self::release_orphans`] has run `release`.
    pub(in crate::pool) fn adopt(&self, context: &Context, charges: Vec<Charge>, release: Release) {
        let orphan = Orphan { context: context.clone(), release, charges };
        if self.id.is_inherited() { mem::forget(orphan) } else { orphans().push(orphan) }
    }

    /// If this is an arena whose context has orphans, waits for that context and releases them all.
    /// Gives how many of their bytes were this pool's, or `None` if nothing was released.
    pub(in crate::pool) fn release_orphans(&self) -> Option<usize> {
        let is_arena = self.source.backing == Backing::Device && !self.id.is_inherited();
        let context = self.device.context().filter(|_| is_arena)?;
        // Taken before the wait, which says nothing of the kernels of an orphan that comes during it.
        let due: Vec<_> = orphans().extract_if(.., |orphan| orphan.context.cudarc() == context).collect();
        // Any other failure has ended the context's kernels.
        if due.first()?.context.synchronize().is_err_and(|error| driver::is_from_a_capture(&error)) {
            orphans().extend(due);
            return None;
        }
        let mut own_bytes = 0;
        for Orphan { release, charges, .. } in due {
            self.or_record(release());
            own_bytes += charges.iter().filter(|charge| charge.is_to(self)).map(Charge::bytes).sum::<usize>();
        }
        Some(own_bytes)
    }
}

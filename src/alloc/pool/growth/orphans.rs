//! Memory whose owner has gone, but which could not be released then.
//!
//! That is a kernel heap which a module or a graph still uses, and a pool that was dropped during a capture or beside a
//! long kernel. It stays here until a later call finds that it can go. The list belongs to the process, because no pool
//! need be left.

use std::{
    mem,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use super::{Charge, Growth};
use crate::{
    error::{Error, Result},
    sys::{
        driver::{Activity, Context, PinnedBuffer},
        os::PerProcess,
    },
};

/// Device memory that is charged to a pool. It must not own the pool.
pub(crate) trait Charged: Send {
    fn context(&self) -> &Context;

    /// Whether a kernel that uses it could still be launched. Once false, it stays so.
    fn is_reachable(&self) -> bool;

    /// # Safety
    /// It was not reachable, and its context has since finished all its work.
    unsafe fn release(self: Box<Self>) -> Result<()>;
}

enum Memory {
    /// If the GPU was busy at its drop, that kernel may still be running.
    Pool {
        was_busy: bool,
    },
    Charged(Box<dyn Charged>, Vec<Charge>),
    Released,
}

struct Orphan {
    growth: Arc<Growth>,
    /// Held during an attempt, so that a request which needs the memory waits for that attempt's outcome.
    memory: Mutex<Memory>,
}

/// Never held across a driver call.
fn orphans() -> MutexGuard<'static, Vec<Arc<Orphan>>> {
    static ORPHANS: PerProcess<Mutex<Vec<Arc<Orphan>>>> = PerProcess::new();
    ORPHANS.get().lock().unwrap_or_else(PoisonError::into_inner)
}

impl Orphan {
    /// Gives the bytes that it refunded to its pool, or `None` if it must stay.
    fn release(&self, may_wait: bool) -> Option<usize> {
        let mut memory = match may_wait {
            true => self.memory.lock().unwrap_or_else(PoisonError::into_inner),
            false => self.memory.try_lock().ok()?,
        };
        let can_go = match &*memory {
            // SAFETY: the pool's last handle has gone.
            Memory::Pool { .. } if may_wait => unsafe { self.growth.try_dissolve(Duration::MAX, false) },
            // SAFETY: as above.
            Memory::Pool { was_busy } => unsafe { self.growth.try_dissolve(Duration::ZERO, *was_busy) },
            Memory::Charged(it, _) => !it.is_reachable() && self.has_caught_up(it.context(), may_wait),
            Memory::Released => true,
        };
        let Memory::Charged(it, charges) = can_go.then(|| mem::replace(&mut *memory, Memory::Released))?
        else {
            return Some(0);
        };
        // SAFETY: both conditions were checked just now, in that order.
        self.growth.or_record(unsafe { it.release() });
        Some(charges.iter().map(Charge::bytes).sum())
    }

    fn has_caught_up(&self, context: &Context, may_wait: bool) -> bool {
        if !may_wait {
            return context.wait_until_idle(Duration::ZERO) == Activity::Idle;
        }
        let waited = context.synchronize().inspect_err(|error| self.growth.record(error.clone()));
        // A wait beside a capture needs some pinned memory. Any other failure has ended the context's kernels.
        !matches!(waited, Err(Error::PinRefused { .. }))
    }
}

/// Releases the orphans of the pools that `is_wanted` names, and gives the bytes that were refunded to those, or `None`
/// if none went.
pub(super) fn release(is_wanted: impl Fn(&Growth) -> bool, may_wait: bool) -> Option<usize> {
    let wanted: Vec<_> = orphans().iter().filter(|orphan| is_wanted(&orphan.growth)).cloned().collect();
    let release = |orphan: &Arc<Orphan>| {
        orphan.release(may_wait).inspect(|_| orphans().retain(|other| !Arc::ptr_eq(other, orphan)))
    };
    wanted.iter().filter_map(release).reduce(|sum, bytes| sum + bytes)
}

/// Releases what was put off and can go now, in any pool. It waits for no kernel.
pub(crate) fn release_orphans() {
    release(|_| true, false);
    PinnedBuffer::free_spares();
}

impl Growth {
    /// Keeps `charges` until `memory` has been released. With `may_wait`, that is now, unless it is reachable.
    pub(in crate::alloc::pool) fn adopt(
        self: &Arc<Self>,
        memory: Box<dyn Charged>,
        charges: Vec<Charge>,
        may_wait: bool,
    ) {
        let orphan = Orphan { growth: self.clone(), memory: Mutex::new(Memory::Charged(memory, charges)) };
        if self.id.is_inherited() {
            mem::forget(orphan);
        } else if may_wait && orphan.release(true).is_some() {
            release_orphans();
        } else {
            orphans().push(Arc::new(orphan));
        }
    }

    pub(super) fn dissolve_later(self: &Arc<Self>, was_busy: bool) {
        orphans()
            .push(Arc::new(Orphan { growth: self.clone(), memory: Mutex::new(Memory::Pool { was_busy }) }));
    }

    /// It may wait for the GPU. Gives the bytes that were refunded.
    pub(super) fn release_own_orphans(&self) -> usize {
        release(|owner| owner.id == self.id, true).unwrap_or(0)
    }
}

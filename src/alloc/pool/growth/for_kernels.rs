//! Makes room for a running kernel that has asked for memory.
//!
//! The thread that answers must call nothing on a stream. Another thread may be in a copy to pageable memory behind
//! that very kernel, and holds the stream's lock in the driver until the kernel ends. So the answering thread only gives
//! back idle regions. It leaves the look at fences to a second thread, for which it waits briefly.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    time::Duration,
};

use super::{Growth, shortage::Need, without_waiting};
use crate::{alloc::memory::budget::Tenant, error::Result, sys::background::Background};

static SETTLING: Background = Background::new("cuda-alloc-room", Duration::ZERO);
static IS_SETTLING: AtomicBool = AtomicBool::new(false);
/// Far longer than a look takes unless the driver holds it up.
const LONGEST_WAIT: Duration = Duration::from_millis(50);

impl Growth {
    /// What [`Self::with_room`] does on the answering thread, once `attempt` has failed.
    pub(super) fn with_room_for_a_kernel<T>(
        &self,
        need: Need,
        attempt: &impl Fn() -> Result<T>,
    ) -> Result<T> {
        let with_idle = || {
            let _reclaimed = self.caches.reclaim();
            attempt()
                .or_else(|refusal| self.with_own_idle(need, refusal, attempt))
                .or_else(|refusal| self.with_others_idle(need, refusal, attempt))
        };
        with_idle().or_else(|refusal| {
            if !self.could_fit(need, &refusal) {
                return Err(refusal);
            }
            settle_elsewhere(self.budget.tenants(), need.size());
            with_idle()
        })
    }
}

/// Has the pools free what the GPU is done with. It does nothing while an earlier call's look is held up.
fn settle_elsewhere(pools: Vec<Arc<dyn Tenant>>, bytes: usize) {
    if IS_SETTLING.swap(true, SeqCst) {
        return;
    }
    let (done, finished) = mpsc::channel();
    let job = move || {
        // A probe is what can be held up, so every pool's events come first.
        for probing in [false, true] {
            pools.iter().for_each(|pool| _ = without_waiting(|| pool.settle(probing, bytes)));
        }
        IS_SETTLING.store(false, SeqCst);
        let _ = done.send(());
        true
    };
    match SETTLING.poll(job) {
        Ok(()) => _ = finished.recv_timeout(LONGEST_WAIT),
        Err(_) => IS_SETTLING.store(false, SeqCst),
    }
}

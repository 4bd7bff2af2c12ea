//! Memory that is not the pool's own, and is dropped once a fence has passed.

use std::{
    mem::ManuallyDrop,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use super::Fence;
use crate::{error::Result, sys::driver::stream::StreamRef};

/// A fence that passes only once it has dropped its owner, so a request that waits for it finds the room there.
pub(super) struct Disposal {
    fence: Arc<dyn Fence>,
    /// If the fence never passes, a GPU may use the memory for ever.
    owner: Mutex<Option<ManuallyDrop<Box<dyn Send>>>>,
    refund: usize,
    refunds: Arc<AtomicUsize>,
}

impl Disposal {
    /// `refund` counts in `refunds` until the owner has been dropped.
    pub(super) fn new(
        owner: Box<dyn Send>,
        fence: Arc<dyn Fence>,
        refund: usize,
        refunds: Arc<AtomicUsize>,
    ) -> Self {
        refunds.fetch_add(refund, SeqCst);
        Self { fence, owner: Mutex::new(Some(ManuallyDrop::new(owner))), refund, refunds }
    }

    fn dispose(&self) {
        // Held meanwhile, so that no other thread reports the fence as passed too soon.
        let mut owner = self.owner.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(owner) = owner.take() {
            drop(ManuallyDrop::into_inner(owner));
            self.refunds.fetch_sub(self.refund, SeqCst);
        }
    }
}

impl Fence for Disposal {
    fn stream(&self) -> Option<u64> {
        self.fence.stream()
    }

    fn is_recorded(&self) -> bool {
        self.fence.is_recorded()
    }

    fn has_passed(&self) -> Result<bool> {
        Ok(self.fence.has_passed()?.then(|| self.dispose()).is_some())
    }

    fn record(&self) -> Result<()> {
        self.fence.record()
    }

    fn wait(&self) -> Result<()> {
        self.fence.wait().map(|()| self.dispose())
    }

    fn hold_back(&self, stream: StreamRef<'_>) -> Result<()> {
        self.fence.hold_back(stream)
    }
}

//! What a freed block waits for.

use std::time::Duration;

use crate::{error::Result, sys::driver::stream::StreamRef};

/// A point in the work of one or more streams. It has no event at first, because recording one from a drop could
/// meet another thread's capture, which can crash the driver.
///
/// It must not own the pool. Only `stream` and `is_recorded` may be called under the lock of the waiting blocks.
/// While its methods fail, its blocks are not reused.
pub(crate) trait Fence: Send + Sync {
    /// Its stream, by a number that no other has. `None` for several streams.
    fn stream(&self) -> Option<u64>;

    fn is_recorded(&self) -> bool;

    /// Without an event it says no, and asks the next call on the stream to record one.
    fn has_passed(&self) -> Result<bool>;

    /// Records its event now, from outside any call on the stream. This is a last resort.
    fn record(&self) -> Result<()>;

    /// Records its event if need be, and blocks until that has passed.
    fn wait(&self) -> Result<()>;

    /// Blocks for about `patience`, unless it has passed. Says whether it has.
    fn wait_up_to(&self, patience: Duration) -> Result<bool> {
        self.record()?;
        Ok(self.has_passed()? || {
            std::thread::sleep(patience);
            self.has_passed()?
        })
    }

    /// Holds the later work of `stream` back until it has passed. It must be recorded.
    fn hold_back(&self, stream: StreamRef<'_>) -> Result<()>;
}

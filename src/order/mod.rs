//! The order of work on streams, and what waits for it. It knows streams and events, and no memory.

mod last_use;
mod timeline;
mod waiting;

pub(crate) use last_use::LastUse;
pub(crate) use timeline::Timeline;
pub(crate) use waiting::{Entry, Front, Ticket, Waiting};

use crate::error::Result;

/// A point in the work of one or more streams. It is called and dropped with no lock held, and must
/// not own the pool. While its methods fail, its block is not reused.
pub(crate) trait Fence: Send + Sync {
    fn has_passed(&self) -> Result<bool>;

    fn wait(&self) -> Result<()>;

    /// Its stream, by a number that no other has while the fence lives. `None` for several streams.
    fn stream(&self) -> Option<u64>;
}

//! The order of work on streams, and what waits for it. It knows streams and events, and no memory.
//!
//! | Module | Job |
//! |---|---|
//! | `timeline`, `uses` | the order of one buffer's uses |
//! | `ledger`, `mark` | what dropped buffers leave for a stream's next call |
//! | `capture`, `replay` | the buffers that a graph holds, and their order at its launches |

mod capture;
mod ledger;
mod mark;
mod replay;
mod timeline;
mod uses;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use capture::Capture;
pub(crate) use ledger::Home;
pub(crate) use mark::{Mark, Marks};
pub(crate) use replay::Replayable;
pub(crate) use timeline::Timeline;
pub(crate) use uses::Access;

/// No panic leaves what these locks guard half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

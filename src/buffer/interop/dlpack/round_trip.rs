//! Releases an import of one of this crate's own exports.
//!
//! A dropped import waits in its arena until a later call looks, and an export keeps its arena alive:
//!
//! ```text
//! arena ──▶ dropped import ──▶ tensor, perhaps inside another library's ──▶ exported buffer ──▶ that arena, or another
//! ```
//!
//! Once the program has let go of the arenas in such a ring, no call would ever look. So a thread watches these
//! imports instead. They are known by their addresses, which stay the same inside any wrapper.

use std::{
    collections::BTreeMap,
    mem,
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

use crate::{alloc::pool::Fence, error::Error, sys::os::PerProcess};

const POLL_INTERVAL: Duration = Duration::from_millis(5);

struct Watch {
    fence: Arc<dyn Fence>,
    release: Box<dyn FnOnce() + Send>,
}

#[derive(Default)]
struct State {
    /// How many live exports have each start and end.
    exports: BTreeMap<(u64, u64), usize>,
    /// Those that the thread has yet to take over.
    watches: Vec<Watch>,
    has_thread: bool,
}

/// Nothing is called or dropped under it.
fn state() -> MutexGuard<'static, State> {
    static STATE: PerProcess<Mutex<State>> = PerProcess::new();
    STATE.get().lock().unwrap_or_else(PoisonError::into_inner)
}

/// Lists an export's addresses until it is dropped.
pub(super) struct Exported((u64, u64));

impl Exported {
    pub(super) fn new(addresses: Range<u64>) -> Self {
        let key = (addresses.start, addresses.end);
        *state().exports.entry(key).or_default() += 1;
        Self(key)
    }
}

impl Drop for Exported {
    fn drop(&mut self) {
        let exports = &mut state().exports;
        // The child of a `fork` starts with an empty list.
        match exports.get_mut(&self.0) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(exports.remove(&self.0)),
        }
    }
}

/// Whether a tensor at `address` may keep an export alive. One with no elements has address 0, and may be a view of any.
pub(super) fn may_hold_an_export(address: u64) -> bool {
    let exports = &state().exports;
    match address {
        0 => !exports.is_empty(),
        _ => exports.range(..=(address, u64::MAX)).rev().any(|(&(_, end), _)| address < end),
    }
}

/// Calls `release` on another thread once `fence` has passed.
pub(super) fn release_after(fence: Arc<dyn Fence>, release: impl FnOnce() + Send + 'static) {
    let mut state = state();
    state.watches.push(Watch { fence, release: Box::new(release) });
    if !state.has_thread {
        // If the system refuses a thread, the next call tries again, and the arena's own calls still release them.
        state.has_thread = thread::Builder::new().name("cuda-allocator-dlpack".into()).spawn(watch).is_ok();
    }
}

/// It ends when nothing is left to watch.
fn watch() {
    let mut watches = Vec::new();
    loop {
        {
            let mut state = state();
            watches.append(&mut state.watches);
            if watches.is_empty() {
                state.has_thread = false;
                return;
            }
        }
        // The thread that dropped a buffer records its event meanwhile, if it can. This one knows less of the stream.
        thread::sleep(POLL_INTERVAL);
        for watch in mem::take(&mut watches) {
            match watch.fence.record().and_then(|()| watch.fence.has_passed()) {
                Ok(true) => (watch.release)(),
                Ok(false) | Err(Error::Capturing { .. }) => watches.push(watch),
                // The GPU may still be using the tensor, so it stays with the arena, which reports the failure.
                Err(_) => {}
            }
        }
    }
}

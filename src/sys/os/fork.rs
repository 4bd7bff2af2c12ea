//! Tells the child of a `fork` from its parent.

use std::{
    ptr,
    sync::atomic::{
        AtomicBool, AtomicPtr, AtomicU32,
        Ordering::{AcqRel, Acquire, Relaxed},
    },
};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// A process. It differs from every one that it was forked from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Process(u32);

impl Process {
    pub(crate) fn current() -> Self {
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Relaxed);
        }
        // Not a `Once`, which a `fork` could leave running for ever. A second handler does no harm.
        static WATCHING: AtomicBool = AtomicBool::new(false);
        if !WATCHING.load(Relaxed) {
            super::after_fork(count_fork);
            WATCHING.store(true, Relaxed);
        }
        Self(FORKS.load(Relaxed))
    }

    pub(crate) fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}

/// A static that the child of a `fork` makes anew, since a lock in its parent's may be held for ever.
pub(crate) struct PerProcess<T>(AtomicPtr<(Process, T)>);

impl<T: Default + Send + Sync> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub(crate) fn get(&'static self) -> &'static T {
        loop {
            let known = self.0.load(Acquire);
            // SAFETY: it is null, or a value that was leaked below and is only ever shared.
            match unsafe { known.as_ref() } {
                Some((process, value)) if process.is_current() => return value,
                _ => {
                    let new = Box::into_raw(Box::new((Process::current(), T::default())));
                    // A thread that loses this race leaks its value, once.
                    let _ = self.0.compare_exchange(known, new, AcqRel, Acquire);
                }
            }
        }
    }
}

//! Keeps the child of a `fork` away from its parent's driver.
//!
//! A driver that has started is of no use in a child, whose calls can fail, hang on a lock that some thread of
//! the parent held, or disturb the parent's GPU. That holds for every context, so the mark is the process's. One
//! on each context would miss those that the child wraps anew, such as that of an inherited stream.

use std::sync::OnceLock;

use crate::{
    error::{Error, Result},
    sys::os::Process,
};

static OWNER: OnceLock<Process> = OnceLock::new();

/// Notes that the driver has started in this process, unless it had in an ancestor.
pub(super) fn claim() {
    OWNER.get_or_init(Process::current);
}

/// Whether the driver started in a process that this one was forked from. A drop then leaks what it holds.
pub(crate) fn is_inherited() -> bool {
    OWNER.get().is_some_and(|owner| !owner.is_current())
}

/// Entering a context checks this. It is for code that takes a lock or calls cudarc before it enters one.
pub(crate) fn refuse_inherited() -> Result<()> {
    if is_inherited() { Err(Error::Forked) } else { Ok(()) }
}

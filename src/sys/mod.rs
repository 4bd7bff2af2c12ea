//! The operating system, the CUDA driver, and the devices that it offers.

pub(crate) mod background;
pub(crate) mod device;
pub(crate) mod driver;
pub(crate) mod os;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Ignores poisoning, since no panic leaves what this crate's locks guard half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! The exchange by DLPack, with a library that these tests play. `frameworks.py` has real ones.

mod export;
mod headers;
mod import;
mod library;
#[cfg(target_os = "linux")]
mod round_trips;

use std::fmt::Debug;

use cuda_allocator::Error;

const LEN: usize = 1 << 16;

#[track_caller]
fn assert_refused<T: Debug>(outcome: Result<T, impl Into<Error>>, cause: &str) {
    let error = outcome.map_err(Into::into).unwrap_err();
    assert!(matches!(&error, Error::Dlpack { reason, .. } if reason.contains(cause)), "{error}");
}

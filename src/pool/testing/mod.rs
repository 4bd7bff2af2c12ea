//! The pool's tests, and the mocks and the model that they share with the fuzzer.

#[cfg(all(test, not(loom)))]
mod caching;
#[cfg(all(test, not(loom)))]
mod failures;
#[cfg(all(test, not(loom)))]
mod fences;
#[cfg(all(test, not(loom)))]
mod growth;
#[cfg(all(test, loom))]
mod interleavings;
#[cfg_attr(any(fuzzing, loom), allow(dead_code, reason = "those builds leave most tests out"))]
mod mocks;
#[cfg(not(loom))]
pub(crate) mod model;
#[cfg(all(test, not(loom)))]
mod placement;
#[cfg(all(test, not(loom), target_os = "linux"))]
mod process;
#[cfg(all(test, not(loom)))]
mod scale;
#[cfg(all(test, not(loom)))]
mod siblings;
#[cfg(all(test, not(loom)))]
mod usage;

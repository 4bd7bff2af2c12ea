//! The pool's tests, and the mocks and the model that they share with the fuzzer.

#[cfg(all(test, not(pool_loom)))]
mod bundles;
#[cfg(all(test, not(pool_loom)))]
mod caching;
#[cfg(all(test, not(pool_loom)))]
mod failures;
#[cfg(all(test, not(pool_loom)))]
mod fences;
#[cfg(all(test, not(pool_loom)))]
mod growth;
#[cfg(all(test, pool_loom))]
mod interleavings;
#[cfg_attr(any(fuzzing, pool_loom), allow(dead_code, reason = "those builds leave most tests out"))]
mod mocks;
#[cfg(not(pool_loom))]
pub(crate) mod model;
#[cfg(all(test, not(pool_loom)))]
mod placement;
#[cfg(all(test, not(pool_loom), target_os = "linux"))]
mod process;
#[cfg(all(test, not(pool_loom)))]
mod scale;
#[cfg(all(test, not(pool_loom)))]
mod siblings;
#[cfg(all(test, not(pool_loom)))]
mod usage;

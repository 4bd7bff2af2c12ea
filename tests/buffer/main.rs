//! `OnDevice`, on a GPU and against the mock driver.

#![cfg_attr(unstable_allocator, feature(allocator_api))]

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod away;
mod capture;
mod completion;
mod dropping;
mod giving_back;
mod graphs;
mod green_context;
mod growth;
#[cfg(feature = "half")]
mod half_floats;
mod interop;
mod joining;
mod linked;
#[cfg(target_os = "linux")]
mod mock_driver;
#[cfg(target_os = "linux")]
mod model;
mod ordering;
mod page_table;
mod per_thread;
mod pinned_slices;
#[cfg(target_os = "linux")]
mod ram;
mod refusals;
mod reuse;
mod round_trip;
mod serving;
mod shards;
mod shared_temporaries;
#[cfg(std_allocator)]
mod std_collections;
mod transfers;
mod views;

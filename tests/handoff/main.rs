//! The handoff, on a GPU.

#![cfg_attr(feature = "nightly", feature(allocator_api))]

#[macro_use]
mod rig;

#[path = "../support/alone.rs"]
mod alone;
mod away;
mod capture;
mod completion;
mod dropping;
mod giving_back;
mod graphs;
mod growth;
mod joining;
mod linked;
mod maps;
mod ordering;
mod per_thread;
mod pinned_slices;
mod plans;
#[cfg(target_os = "linux")]
mod processes;
#[cfg(target_os = "linux")]
mod ram;
mod refusals;
mod reuse;
mod round_trip;
mod shards;
#[cfg(feature = "nightly")]
mod std_collections;
mod transfers;
mod views;

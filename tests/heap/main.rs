//! The kernel heap, through the public API.

#[path = "../support/alone.rs"]
mod alone;
mod audited;
mod benchmark;
mod blocks;
mod builds;
mod capture;
mod damage;
mod features;
mod host;
mod local;
mod other_hosts;
mod refusals;
mod rig;
mod room;
mod rows;
mod rust_kernels;
mod soak;
mod stress;
mod timed;
mod unchanged;

//! The handoff, on a GPU.

#[macro_use]
mod rig;

mod capture;
mod dropping;
mod linked;
mod maps;
mod ordering;
mod plans;
mod refusals;
mod round_trip;
mod shards;

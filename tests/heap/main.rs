//! The kernel heap, through the public API.

mod blocks;
mod capture;
mod features;
mod refusals;
mod rig;
mod stress;

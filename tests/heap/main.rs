//! The kernel heap, through the public API.

mod blocks;
mod features;
mod refusals;
mod rig;
mod stress;

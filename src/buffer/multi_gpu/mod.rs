//! One array on several streams, which may be of several GPUs.

mod partition;
mod shards;

pub use shards::{Shards, Shared};

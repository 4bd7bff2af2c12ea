//! The containers that kernels use.

#![cfg_attr(unstable_allocator, feature(allocator_api))]

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod list;
mod map;
mod nested;
mod table;

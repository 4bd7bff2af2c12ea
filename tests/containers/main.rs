//! The containers that kernels use.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod list;
mod map;
mod nested;
mod table;

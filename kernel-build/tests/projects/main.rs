//! Projects that use this crate, built by cargo as their authors would build them.

mod builder;
mod commands;
mod failures;
mod project;
mod staleness;

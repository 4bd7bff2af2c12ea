//! The three public allocators.

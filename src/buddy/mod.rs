//! The buddy system over plain offsets.

//! Where address ranges come from.

//! Sizing a launch.

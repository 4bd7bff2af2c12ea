//! `LaunchPlan`.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod least_waste;
#[cfg(target_os = "linux")]
mod mock_driver;
mod resident;

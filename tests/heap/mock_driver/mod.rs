//! Heaps, `link` and the compiler against the mock driver.

mod linking;
mod memory;
mod nvrtc;

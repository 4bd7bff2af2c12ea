//! The operating system, the CUDA driver, and the devices that it offers.

pub(crate) mod device;
pub(crate) mod driver;
pub(crate) mod os;

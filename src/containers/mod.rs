//! Collections that kernels read or fill, each with its own device code.

mod list;
mod map;
mod nested;
mod table;

pub use list::{DeviceJagged, Gather, KernelList};
pub use nested::{FieldVisitor, Nestable, Nested};
pub use table::{KernelSet, KernelTable, RawTable};

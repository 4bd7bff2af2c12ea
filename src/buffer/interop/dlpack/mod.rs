//! Exchanges buffers with other libraries by DLPack, with no copy.

mod element;
mod export;
mod import;
mod round_trip;
mod tensor;

use std::fmt::Display;

pub use element::DlpackElement;
pub use tensor::DlpackTensor;

use crate::error::Error;

fn refusal(reason: impl Display) -> Error {
    Error::Dlpack { reason: reason.to_string() }
}

//! What kernels, copies and memsets compute.

use std::ops::Range;

/// The only element type. Just its first word is simulated, which makes megabytes cheap.
pub type Element = [u32; 256];
pub const ELEMENT: usize = size_of::<Element>();

/// How the elements that are written follow from those that are read.
#[derive(Clone)]
pub enum Formula {
    Zero,
    Copy,
    Values(Vec<u32>),
    /// The only kernel, with its salt.
    Mix(u32),
}

impl Formula {
    pub fn apply(&self, len: usize, input: Vec<u32>) -> Vec<u32> {
        match self {
            Self::Zero => vec![0; len],
            Self::Copy => input,
            Self::Values(values) => values.clone(),
            Self::Mix(salt) => {
                let sum = input.iter().fold(*salt, |sum, value| sum.wrapping_mul(31).wrapping_add(*value));
                (0..len as u32).map(|index| sum.wrapping_add(index)).collect()
            }
        }
    }
}

/// A kernel, a copy or a memset, by device addresses. Either range may be empty.
#[derive(Clone)]
pub struct Operation {
    pub to: Range<usize>,
    pub from: Range<usize>,
    pub formula: Formula,
}

pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

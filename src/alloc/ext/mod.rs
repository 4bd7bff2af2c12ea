//! Extension traits: fast and fallible ways to fill a `Vec`, and lending pinned memory to cudarc.
//!
//! They are apart from the crate's root so that a program imports their methods only by choice.
//!
//! ```
//! use cuda_allocator::{Device, PinnedAlloc, ext::*};
//!
//! let pinned = PinnedAlloc::new(&Device::auto())?;
//! let mut xs = (1..4u32).try_collect_in(&pinned)?;
//! xs.try_extend_from_slice(&[4, 5])?;
//! assert_eq!(xs, [1, 2, 3, 4, 5]);
//! # Ok::<(), cuda_allocator::Error>(())
//! ```

mod any_vec;
mod read;
mod slice;
#[cfg(std_allocator)]
mod std_vec;
mod vec;

pub(crate) use any_vec::AnyVec;
pub use read::ReadExt;
pub(super) use read::whole_file;
pub use slice::{PinnedSlice, SliceExt};
#[cfg(std_allocator)]
pub use std_vec::StdVecExt;
pub use vec::{IteratorExt, VecExt};

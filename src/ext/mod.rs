//! Extension traits: the allocators' methods for generic code, and fast, fallible ways to fill a `Vec`.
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

mod alloc;
mod read;
mod vec;

pub use alloc::AllocExt;

pub use read::ReadExt;
pub use vec::{IteratorExt, VecExt};

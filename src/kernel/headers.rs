//! The CUDA headers, embedded in the crate.

use std::{fs, io, path::Path};

macro_rules! headers {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("include/", $name)))),*] };
}

/// Each header's name, as it is included, and its text.
pub(super) const HEADERS: &[(&str, &str)] = headers![
    "cuda_allocator.cuh",
    "cuda_allocator/allocate.cuh",
    "cuda_allocator/atomics.cuh",
    "cuda_allocator/bits.cuh",
    "cuda_allocator/buddy.cuh",
    "cuda_allocator/checked.cuh",
    "cuda_allocator/copy.cuh",
    "cuda_allocator/grid.cuh",
    "cuda_allocator/hash_map.cuh",
    "cuda_allocator/heap.cuh",
    "cuda_allocator/large.cuh",
    "cuda_allocator/layout.cuh",
    "cuda_allocator/page_set.cuh",
    "cuda_allocator/platform.cuh",
    "cuda_allocator/refill.cuh",
    "cuda_allocator/release.cuh",
    "cuda_allocator/rows.cuh",
    "cuda_allocator/scratch.cuh",
    "cuda_allocator/size_class.cuh",
    "cuda_allocator/slab.cuh",
    "cuda_allocator/vector.cuh",
    "cuda_allocator/warp.cuh",
];

/// Writes `cuda_allocator.cuh` and the folder of its parts into `directory`, for nvcc's `-I`.
///
/// # Errors
/// The file system's, if a folder or a file cannot be written.
pub fn write_headers(directory: impl AsRef<Path>) -> io::Result<()> {
    let directory = directory.as_ref();
    fs::create_dir_all(directory.join("cuda_allocator"))?;
    HEADERS.iter().try_for_each(|(name, text)| fs::write(directory.join(name), text))
}

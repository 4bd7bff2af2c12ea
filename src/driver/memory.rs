//! Pinned, managed and device allocations.

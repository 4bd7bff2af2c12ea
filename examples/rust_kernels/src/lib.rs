//! The kernel, and what it shares with the host. `build.rs` compiles this library for the GPU, and `main.rs` uses it
//! as any other.
#![no_std]

extern crate alloc;

pub mod json;

use core::slice;

use bytemuck::{Pod, Zeroable};
use cuda_allocator_kernel::{GlobalHeap, grid_stride, kernel};

/// Serves serde_json's `Vec`s, `String`s and `BTreeMap`s on the GPU.
#[cfg_attr(target_arch = "nvptx64", global_allocator)]
pub static HEAP: GlobalHeap = GlobalHeap;

/// Where a document lies in the text of them all.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Span {
    pub start: usize,
    pub len: usize,
}

kernel! {
    /// Parses each document, and writes its checksum.
    ///
    /// # Safety
    /// `spans` and `checksums` have `count` elements, and each span lies within `text`.
    pub unsafe fn parse(text: *const u8, spans: *const Span, checksums: *mut u64, count: usize) {
        for index in grid_stride(count) {
            // SAFETY: the index and its span are in range, and no other thread has this index.
            unsafe {
                let span = *spans.add(index);
                let document = slice::from_raw_parts(text.add(span.start), span.len);
                checksums.add(index).write(json::checksum(document));
            }
        }
    }
}

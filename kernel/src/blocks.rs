//! The `Allocator` traits, for each type that gives out blocks.

use core::{
    alloc::Layout,
    ptr::{self, NonNull},
};

use crate::{GlobalHeap, Heap, Local, calls};

/// The greatest alignment that a block has by its size alone.
pub(crate) const PAGE_BYTES: usize = 64 << 10;

/// A source of blocks that are never empty, and are aligned and rounded up to 16 bytes.
///
/// # Safety
/// A block fits its layout, overlaps no other, and lasts until it is released or the source is dropped.
pub(crate) unsafe trait Blocks {
    /// Null if there is no room.
    fn take(&self, layout: Layout) -> *mut u8;

    /// Keeps the contents. Null means that there is no room, and that the block is as it was.
    ///
    /// # Safety
    /// The block is live, is from this source, fits `old`, and is aligned for `new`.
    unsafe fn resize(&self, block: *mut u8, old: Layout, new: Layout) -> *mut u8;

    /// # Safety
    /// The block is live, is from this source, and fits `layout`.
    unsafe fn release(&self, block: *mut u8, layout: Layout);

    #[inline]
    fn take_zeroed(&self, layout: Layout) -> *mut u8 {
        let block = self.take(layout);
        if !block.is_null() {
            // SAFETY: the block is ours, and has that many bytes.
            unsafe { calls::fill(block, ptr::null(), layout.size()) };
        }
        block
    }

    /// Resizes a block by taking another.
    ///
    /// # Safety
    /// As for [`release`](Self::release).
    #[inline]
    unsafe fn relocate(&self, block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { self.move_block(block, old, self.take(new), new) }
    }

    /// Gives `moved`. Unless that is null, it gets the block's contents, and the block is released.
    ///
    /// # Safety
    /// As for [`release`](Self::release), and `moved` is null or another live block that fits `new`.
    #[inline]
    unsafe fn move_block(&self, block: *mut u8, old: Layout, moved: *mut u8, new: Layout) -> *mut u8 {
        if !moved.is_null() {
            // SAFETY: they are two live blocks with that many bytes, and the rest is the caller's promise.
            unsafe {
                calls::fill(moved, block, old.size().min(new.size()));
                self.release(block, old);
            }
        }
        moved
    }
}

/// The size for which the header's `realloc`, which is not told the alignment, keeps that of `layout`. A
/// block is aligned to every power of two, up to a page, that divides its size.
#[inline]
pub(crate) fn aligning_size(layout: Layout) -> Option<usize> {
    (layout.align() <= PAGE_BYTES).then(|| layout.pad_to_align().size())
}

/// Stands for a block of no bytes.
#[inline]
fn dangling(layout: Layout) -> *mut u8 {
    ptr::without_provenance_mut(layout.align())
}

/// The slice has just the size that was asked for, since a collection may pass any length of it back.
#[inline]
fn as_slice(block: *mut u8, layout: Layout) -> Option<NonNull<[u8]>> {
    NonNull::new(block).map(|block| NonNull::slice_from_raw_parts(block, layout.size()))
}

/// # Safety
/// The block is live, is from `blocks` unless it is empty, and fits `old`.
#[inline]
unsafe fn reshape(blocks: &impl Blocks, block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
    // SAFETY: the caller's promise, and no empty block or layout is passed on.
    unsafe {
        match (old.size(), new.size()) {
            (0, 0) => dangling(new),
            (0, _) => blocks.take(new),
            (_, 0) => {
                blocks.release(block, old);
                dangling(new)
            }
            _ if new.align() > old.align() => blocks.relocate(block, old, new),
            _ => blocks.resize(block, old, new),
        }
    }
}

macro_rules! implement {
    ($api:ident for $($source:ty),*) => {$(
        // SAFETY: `Blocks` promises the same of its blocks, and none lies in the value that gave it out.
        // Nothing unwinds, in these methods or in a drop, because a panic on the GPU traps.
        unsafe impl $api::Allocator for $source {
            #[inline]
            fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, $api::AllocError> {
                let block = if layout.size() == 0 { dangling(layout) } else { self.take(layout) };
                as_slice(block, layout).ok_or($api::AllocError)
            }

            #[inline]
            fn allocate_zeroed(&self, layout: Layout) -> Result<NonNull<[u8]>, $api::AllocError> {
                let block = if layout.size() == 0 { dangling(layout) } else { self.take_zeroed(layout) };
                as_slice(block, layout).ok_or($api::AllocError)
            }

            #[inline]
            unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
                if layout.size() != 0 {
                    // SAFETY: the caller's promise.
                    unsafe { self.release(block.as_ptr(), layout) }
                }
            }

            #[inline]
            unsafe fn grow(
                &self,
                block: NonNull<u8>,
                old: Layout,
                new: Layout,
            ) -> Result<NonNull<[u8]>, $api::AllocError> {
                // SAFETY: the caller's promise.
                as_slice(unsafe { reshape(self, block.as_ptr(), old, new) }, new).ok_or($api::AllocError)
            }

            #[inline]
            unsafe fn shrink(
                &self,
                block: NonNull<u8>,
                old: Layout,
                new: Layout,
            ) -> Result<NonNull<[u8]>, $api::AllocError> {
                // SAFETY: the caller's promise.
                as_slice(unsafe { reshape(self, block.as_ptr(), old, new) }, new).ok_or($api::AllocError)
            }
        }
    )*};
}

use allocator_api2::alloc as api_02;
implement!(api_02 for Heap, GlobalHeap, Local);

#[cfg(feature = "allocator-api2-04")]
use allocator_api2_04::alloc as api_04;
#[cfg(feature = "allocator-api2-04")]
implement!(api_04 for Heap, GlobalHeap, Local);

#[cfg(std_allocator)]
use core::alloc as api_core;
#[cfg(std_allocator)]
implement!(api_core for Heap, GlobalHeap, Local);

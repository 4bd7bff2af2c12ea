//! The heap, as a kernel's argument and as its global allocator.

use core::alloc::{GlobalAlloc, Layout};

use crate::{
    blocks::{Blocks, aligning_size},
    calls,
};

/// The kernel's side of a `KernelHeap`, and an [`Allocator`](crate::Allocator). Take it as a kernel parameter,
/// for which the host passes `&heap`, and copy it freely.
///
/// It is the same argument as C++'s `cuda_allocator::Heap`, and need not be the heap that the module is linked
/// to. Any thread of any later launch may free a block.
///
/// ```no_run
/// use cuda_allocator_kernel::{Heap, collections::Vec};
///
/// fn digits(mut n: u32, heap: Heap) -> Vec<u8, Heap> {
///     let mut digits = Vec::new_in(heap);
///     while n > 0 {
///         digits.push((n % 10) as u8);
///         n /= 10;
///     }
///     digits
/// }
/// ```
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Heap(pub(crate) [u64; 3]);

impl Heap {
    /// The size of the region that a `Local` may take, or 0.
    #[inline]
    pub(crate) fn promise_region(self, estimated_bytes: usize) -> u32 {
        let [a, b, c] = self.0;
        // SAFETY: only a launch makes a `Heap`, and it promises a live one.
        unsafe { calls::promise_region_in(a, b, c, estimated_bytes) }
    }

    #[inline]
    pub(crate) fn end_promise(self, bytes: u32) {
        let [a, b, c] = self.0;
        // SAFETY: the heap is live, and the call changes only a count that decides who gets a region.
        unsafe { calls::end_promise_in(a, b, c, bytes) }
    }

    /// A block, or null, which is one of the heap's failures if `counts`.
    #[inline]
    pub(crate) fn take_block(self, bytes: usize, alignment: usize, counts: bool) -> *mut u8 {
        let [a, b, c] = self.0;
        // SAFETY: the heap is live.
        unsafe { calls::allocate_in(a, b, c, bytes, alignment, counts.into()) }
    }

    /// # Safety
    /// The block is null, or is a live one of this heap.
    #[inline]
    pub(crate) unsafe fn free(self, block: *mut u8) {
        let [a, b, c] = self.0;
        // SAFETY: the caller's promise.
        unsafe { calls::free_in(a, b, c, block) }
    }
}

// SAFETY: the header's calls give such blocks. Only a launch makes a `Heap`, and it promises a live one.
unsafe impl Blocks for Heap {
    #[inline]
    fn take(&self, layout: Layout) -> *mut u8 {
        self.take_block(layout.size(), layout.align(), true)
    }

    #[inline]
    unsafe fn resize(&self, block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
        let [a, b, c] = self.0;
        // SAFETY: the caller's promise.
        unsafe {
            match aligning_size(new) {
                Some(bytes) => calls::realloc_in(a, b, c, block, bytes, 1),
                None => self.relocate(block, old, new),
            }
        }
    }

    #[inline]
    unsafe fn release(&self, block: *mut u8, _: Layout) {
        // SAFETY: the caller's promise.
        unsafe { self.free(block) }
    }
}

/// The heap that the module is linked to. As the global allocator, it makes `alloc`'s `Vec`, `Box`, `String`
/// and `BTreeMap` work in kernels. It is an [`Allocator`](crate::Allocator) too.
///
/// Each thread cuts blocks of up to 4 KiB from chunks of its own, which makes this faster than a [`Heap`]. Such a block
/// is one of the heap like any other: it may go to another thread, outlive the kernel, and be freed by C++.
///
/// ```ignore
/// #[cfg_attr(target_arch = "nvptx64", global_allocator)]
/// pub static HEAP: cuda_allocator_kernel::GlobalHeap = cuda_allocator_kernel::GlobalHeap;
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct GlobalHeap;

// SAFETY: the header's calls give such blocks. A launch promises that it uses none of a heap that has gone.
unsafe impl Blocks for GlobalHeap {
    #[inline]
    fn take(&self, layout: Layout) -> *mut u8 {
        calls::thread_allocate(layout.size(), layout.align(), 1)
    }

    #[inline]
    unsafe fn resize(&self, block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
        // SAFETY: the block is a live one of the linked heap.
        let resized =
            aligning_size(new).map(|bytes| unsafe { calls::thread_try_resize(block, bytes, new.align()) });
        if let Some(resized) = resized.filter(|resized| !resized.is_null()) {
            return resized;
        }
        // A block that shrinks can stay where it is if the heap is full.
        let grows = new.size() > old.size();
        match calls::thread_allocate(new.size(), new.align(), grows.into()) {
            moved if moved.is_null() && !grows => block,
            // SAFETY: the block fits `old`, and the new one fits `new`.
            moved => unsafe { self.move_block(block, old, moved, new) },
        }
    }

    #[inline]
    unsafe fn release(&self, block: *mut u8, _: Layout) {
        // SAFETY: the caller's promise.
        unsafe { calls::thread_free(block) }
    }
}

// SAFETY: `Blocks` promises what this trait asks, and never unwinds.
unsafe impl GlobalAlloc for GlobalHeap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.take(layout)
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        self.take_zeroed(layout)
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, old: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: the caller promises a live block that fits `old`, and a size that makes a valid layout.
        unsafe { self.resize(block, old, Layout::from_size_align_unchecked(bytes, old.align())) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { self.release(block, layout) }
    }
}

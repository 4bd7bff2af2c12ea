//! A thread's own region of a heap.

use core::{alloc::Layout, cell::Cell, ptr};

use crate::{
    Heap,
    blocks::{Blocks, PAGE_BYTES},
    calls,
    cells::FreeCells,
};

const SMALLEST_CELL: u32 = 16;

/// An [`Allocator`](crate::Allocator) for a thread that can estimate how much it will hold at once, but not
/// bound it. It takes one region of that size from the heap, and shares it out with no atomics or fences. What
/// does not fit spills to the heap, so a wrong estimate costs only speed. The drop returns the region.
///
/// ```no_run
/// use cuda_allocator_kernel::{Heap, Local, collections::Vec};
///
/// fn sum_below(n: u32, heap: Heap) -> u32 {
///     let local = Local::new(heap, 1024);
///     let mut numbers = Vec::new_in(&local);
///     numbers.extend(0..n);
///     numbers.iter().sum()
/// }
/// ```
///
/// Its blocks cannot outlive it:
///
/// ```compile_fail,E0505
/// # use cuda_allocator_kernel::{Local, collections::Box};
/// # fn run(local: Local) -> u32 {
/// let number = Box::new_in(7, &local);
/// drop(local);
/// *number
/// # }
/// ```
#[derive(Debug)]
pub struct Local {
    heap: Heap,
    /// The region's size, which the heap has promised, or 0.
    bytes: Cell<u32>,
    cell_shift: u32,
    /// Null until the region is taken. No cell is free before then.
    start: Cell<*mut u8>,
    free: Cell<FreeCells>,
}

impl Local {
    /// The region is the estimate, up to 4 MiB and up to the thread's share of half the heap. It has at most 64
    /// cells, and a block takes whole ones. An alignment above the size of a cell spills.
    ///
    /// The region is taken once a request of the warp's fits in one. A heap that is half full gives no regions, and
    /// then everything spills.
    #[inline]
    pub fn new(heap: Heap, estimated_bytes: usize) -> Self {
        let bytes = heap.promise_region(estimated_bytes);
        // As the header's `cell_shift_for`. The region is whole cells, and so is aligned to one.
        let cell_shift = bytes.div_ceil(FreeCells::MOST).max(SMALLEST_CELL).next_power_of_two().ilog2();
        Self {
            heap,
            bytes: bytes.into(),
            cell_shift,
            start: ptr::null_mut::<u8>().into(),
            free: FreeCells::new(0).into(),
        }
    }

    #[inline]
    fn has_region(&self) -> bool {
        !self.start.get().is_null()
    }

    #[inline]
    fn all_cells(&self) -> FreeCells {
        FreeCells::new(self.bytes.get() >> self.cell_shift)
    }

    /// The region, if no block lies in it, and otherwise null. The caller frees it.
    #[inline]
    fn part_with_idle_region(&self) -> *mut u8 {
        if self.has_region() && self.free.get() == self.all_cells() {
            self.free.set(FreeCells::new(0));
            self.start.replace(ptr::null_mut())
        } else {
            ptr::null_mut()
        }
    }

    /// `None` for a block that has spilled.
    #[inline]
    fn first_cell(&self, block: *mut u8) -> Option<u32> {
        let offset = block.addr().wrapping_sub(self.start.get().addr());
        (self.has_region() && offset < self.bytes.get() as usize).then(|| offset as u32 >> self.cell_shift)
    }

    #[inline]
    fn could_hold(&self, layout: Layout) -> bool {
        layout.size() <= self.bytes.get() as usize && layout.align() <= 1 << self.cell_shift
    }

    /// For a layout that the region could hold.
    #[inline]
    fn cells_for(&self, layout: Layout) -> u32 {
        ((layout.size() as u32 - 1) >> self.cell_shift) + 1
    }

    #[inline]
    fn take_cells(&self, layout: Layout) -> Option<*mut u8> {
        let count = self.could_hold(layout).then(|| self.cells_for(layout))?;
        let first = self.free.get().find(count)?;
        self.free.set(self.free.get().without(first, count));
        Some(self.start.get().wrapping_add((first << self.cell_shift) as usize))
    }

    #[inline]
    fn take_region_if_due(&self, layout: Layout) {
        let is_due = self.bytes.get() > 0 && !self.has_region();
        if is_due && calls::is_time_for_regions(self.could_hold(layout).into()) != 0 {
            self.start.set(self.heap.take_block(self.bytes.get() as usize, 1, false));
            if self.has_region() {
                self.free.set(self.all_cells());
            } else {
                self.heap.end_promise(self.bytes.take());
            }
        }
    }

    /// Cells, or else a block of the heap. A null counts as no failure.
    #[inline]
    fn first_try(&self, layout: Layout) -> *mut u8 {
        self.take_region_if_due(layout);
        self.take_cells(layout).unwrap_or_else(|| self.heap.take_block(layout.size(), layout.align(), false))
    }

    /// The request may fit once a region that holds nothing is out of the way.
    #[inline]
    fn second_try(&self, layout: Layout) -> *mut u8 {
        let idle = self.part_with_idle_region();
        let promised = if idle.is_null() { 0 } else { self.bytes.take() };
        // SAFETY: it is null, or is the heap's block and unused.
        unsafe { take_without(self.heap, idle, promised, layout) }
    }

    /// False if the cells after the block cannot hold it, and then nothing changes.
    #[inline]
    fn resize_cells(&self, first: u32, old: Layout, new: Layout) -> bool {
        let with_own = self.free.get().with(first, self.cells_for(old));
        let fits = self.could_hold(new) && with_own.has(first, self.cells_for(new));
        if fits {
            self.free.set(with_own.without(first, self.cells_for(new)));
        }
        fits
    }
}

// SAFETY: a block is the heap's, or is cells of the region that no other block has. A layout always tells the
// same number of cells, since the allocator gives out just the size that was asked for.
unsafe impl Blocks for Local {
    #[inline]
    fn take(&self, layout: Layout) -> *mut u8 {
        let block = self.first_try(layout);
        if block.is_null() { self.second_try(layout) } else { block }
    }

    #[inline]
    unsafe fn resize(&self, block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
        match self.first_cell(block) {
            Some(first) if self.resize_cells(first, old, new) => return block,
            None if old.size() > PAGE_BYTES / 2 => {
                // The heap counts a failure of this call, so an empty region makes way first, to be taken again.
                let idle = self.part_with_idle_region();
                // SAFETY: `idle` is null or unused, the block is the heap's, and the rest is the caller's promise.
                return unsafe { resize_without(self.heap, idle, block, old, new) };
            }
            // The heap takes a block back whatever size it is told.
            None if new.size() <= old.size() => return block,
            // Small spilled blocks move as the region's do, so that the lanes of a warp all take one path.
            _ => {}
        }
        // With one move after both tries, churn that spills is up to a tenth slower.
        let moved = self.first_try(new);
        // SAFETY: the caller's promise, and what a try gives is null or a new block that fits `new`.
        unsafe {
            if moved.is_null() {
                self.move_block(block, old, self.second_try(new), new)
            } else {
                self.move_block(block, old, moved, new)
            }
        }
    }

    #[inline]
    unsafe fn release(&self, block: *mut u8, layout: Layout) {
        match self.first_cell(block) {
            Some(first) => self.free.set(self.free.get().with(first, self.cells_for(layout))),
            // SAFETY: the caller's promise, and the block is the heap's.
            None => unsafe { self.heap.free(block) },
        }
    }
}

impl Drop for Local {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the region is null or is the heap's block, and an allocator's blocks end with it.
        unsafe { self.heap.free(self.start.get()) };
        self.heap.end_promise(self.bytes.get());
    }
}

// These rare paths are out of line, and take no `&Local`, so that a `Local` stays in registers.

/// # Safety
/// `region` is null, or is a block of `heap` that nothing uses.
#[cold]
#[inline(never)]
unsafe fn take_without(heap: Heap, region: *mut u8, promised: u32, layout: Layout) -> *mut u8 {
    // SAFETY: the caller's promise.
    unsafe { heap.free(region) };
    heap.end_promise(promised);
    heap.take(layout)
}

/// # Safety
/// As for [`take_without`] and for [`Blocks::resize`].
#[cold]
#[inline(never)]
unsafe fn resize_without(heap: Heap, region: *mut u8, block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
    // SAFETY: the caller's promise.
    unsafe {
        heap.free(region);
        heap.resize(block, old, new)
    }
}

//! What the benchmark's sections share.

use std::{cell::Cell, sync::Arc};

use cuda_allocator::{Device, DeviceArenaAlloc, KernelHeap, cudarc::driver::CudaStream};

use crate::{
    launch::{Kernels, OURS, Result},
    runner::{Heap, Runner},
};

pub const HEAP: usize = 8 << 30;

pub struct Bench {
    pub device: Device,
    pub stream: Arc<CudaStream>,
    pub ours: Runner,
    arena: DeviceArenaAlloc,
    failed_rows: Cell<u32>,
}

impl Bench {
    pub fn new(device: Device) -> Result<Self> {
        let stream = device.context().ok_or("no context")?.default_stream();
        let arena = DeviceArenaAlloc::new(&device)?;
        let ours = Runner::new(&device, &stream, OURS, Heap::Ours(KernelHeap::new(&arena, HEAP)?))?;
        Ok(Self { device, stream, ours, arena, failed_rows: Cell::new(0) })
    }

    pub fn heap(&self, bytes: usize) -> Result<KernelHeap> {
        Ok(KernelHeap::new(&self.arena, bytes)?)
    }

    pub fn growing_heap(&self) -> Result<KernelHeap> {
        Ok(KernelHeap::growing(&self.arena)?)
    }

    /// Prints a row: `labels`, then the cells that `workload` gives on a new heap of `bytes`. It must leave
    /// the heap empty and whole. A row that fails says why, and fails the run once the others are done.
    pub fn row(
        &self,
        labels: &str,
        bytes: usize,
        workload: impl FnOnce(&Kernels, &KernelHeap) -> Result<String>,
    ) {
        let cells = self.heap(bytes).and_then(|heap| {
            let cells = workload(&self.ours.kernels, &heap)?;
            require_empty(&heap).map(|()| cells)
        });
        self.report(labels, cells);
    }

    /// As [`Self::row`], with the cells of a fixed heap of the usual size and then those of a growing one.
    pub fn row_for_both(&self, labels: &str, workload: impl Fn(&Kernels, &KernelHeap) -> Result<String>) {
        self.row(labels, HEAP, |kernels, fixed| {
            let growing = self.growing_heap()?;
            let cells = format!("{} | {}", workload(kernels, fixed)?, workload(kernels, &growing)?);
            require_empty(&growing).map(|()| cells)
        });
    }

    /// Prints a row, as [`Self::row`] does.
    pub fn report(&self, labels: &str, cells: Result<String>) {
        self.failed_rows.set(self.failed_rows.get() + u32::from(cells.is_err()));
        println!("| {labels} | {} |", cells.unwrap_or_else(|error| format!("FAILED: {error}")));
    }

    pub fn finish(self) -> Result<()> {
        match self.failed_rows.get() {
            0 => Ok(()),
            rows => Err(format!("{rows} rows failed").into()),
        }
    }
}

/// Fails if the heap holds a block or is damaged.
pub fn require_empty(heap: &KernelHeap) -> Result<()> {
    match heap.stats()?.blocks {
        0 => Ok(()),
        blocks => Err(format!("{blocks} blocks were lost").into()),
    }
}

/// Starts a Markdown table.
pub fn table(columns: &[&str]) {
    println!("\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

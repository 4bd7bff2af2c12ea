//! A table while the GPU has it.

use std::{
    ffi::CStr,
    mem::{self, offset_of},
    sync::{Arc, OnceLock},
};

use allocator_api2::vec::Vec;
use bytemuck::{Pod, Zeroable};
use cudarc::driver::{CudaStream, DeviceRepr};

use super::{
    KernelTable,
    buckets::Buckets,
    grow_for,
    layout::{Line, Reports},
    next_seed, random_seed,
};
#[cfg(doc)]
use crate::error::Error;
use crate::{
    alloc::CudaAlloc,
    buffer::{Collection, Extent, IntoDevice, OnDevice, order::Access},
    error::Result,
    sys::driver::{module::EmbeddedPtx, stream::StreamRef},
};

static PTX: EmbeddedPtx = EmbeddedPtx::new(concat!(include_str!("../../../ptx/table.ptx"), "\0"));

const BLOCK_THREADS: u32 = 256;

/// A [`KernelTable`] as the 24 plain bytes of a kernel's `Table` or `Set`, from [`OnDevice::on_streams`]. It can be
/// passed to a kernel or a foreign function, or be stored in a struct that one reads. It keeps nothing alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct RawTable {
    pub(super) first_bucket: u64,
    pub(super) seed: u64,
    pub(super) buckets: u64,
}

// SAFETY: it is `repr(C)` plain numbers.
unsafe impl DeviceRepr for RawTable {}

impl RawTable {
    pub(super) fn of<K, V, A: CudaAlloc>(buckets: &Buckets<K, V, A>, address: u64) -> Self {
        let first_bucket = address + size_of::<Reports>() as u64;
        Self { first_bucket, seed: buckets.seed, buckets: buckets.count.into() }
    }

    fn address(self) -> u64 {
        self.first_bucket - size_of::<Reports>() as u64
    }
}

// SAFETY: it is a vector of plain lines, which keeps these promises, and some numbers. Only safe code reads the lines.
unsafe impl<K: Pod, V: Pod, A: CudaAlloc> Collection for KernelTable<K, V, A> {
    type Handle = A;
    type Argument = RawTable;

    fn handle(&self) -> &A {
        self.buckets.lines.allocator()
    }

    fn locate(&mut self) -> Result<(Extent, RawTable)> {
        self.len = OnceLock::new();
        let (extent, address) = self.buckets.lines.locate()?;
        Ok((extent, RawTable::of(&self.buckets, address)))
    }
}

impl<K: Pod, V: Pod, A: CudaAlloc> IntoDevice for KernelTable<K, V, A> {}

impl<K: Pod, V: Pod, A: CudaAlloc> OnDevice<KernelTable<K, V, A>> {
    /// An empty table that starts out with the GPU, with room for at least `capacity` entries, and `stream` as its
    /// home. In an arena it costs no RAM until `into_host`.
    ///
    /// ```no_run
    /// use cuda_allocator::{Device, DeviceArenaAlloc, KernelTable, OnDevice};
    /// # type Counts = OnDevice<KernelTable<u64, u32, DeviceArenaAlloc>>;
    /// # fn launch(table: &mut Counts) {}
    ///
    /// let device = Device::cuda(0)?;
    /// let (arena, stream) = (DeviceArenaAlloc::new(&device)?, device.default_stream()?);
    /// let mut counts = OnDevice::<KernelTable<u64, u32, _>>::with_capacity(arena.clone(), 1 << 20, &stream)?;
    /// launch(&mut counts);
    /// while counts.failures()? > 0 {
    ///     counts.reserve(counts.capacity())?;
    ///     counts.clear()?;
    ///     launch(&mut counts);
    /// }
    /// println!("{:?}", counts.into_host()?.get(&7));
    /// # Ok::<(), cuda_allocator::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::TableTooLarge`], and otherwise as for [`OnDevice::zeroed`].
    pub fn with_capacity(alloc: A, capacity: usize, stream: &Arc<CudaStream>) -> Result<Self> {
        Self::with_seed(alloc, capacity, random_seed(), stream)
    }

    fn with_seed(alloc: A, capacity: usize, seed: u64, stream: &Arc<CudaStream>) -> Result<Self> {
        let (count, lines) = Buckets::<K, V, A>::size_for(capacity)?;
        let lines = OnDevice::<Vec<Line, A>>::zeroed(alloc, lines, stream)?;
        // SAFETY: the table only holds the vector, and `locate` would give its extent and this argument.
        Ok(unsafe {
            lines.wrap(|lines, address| {
                let buckets = Buckets::new(lines, count, seed);
                let argument = RawTable::of(&buckets, address);
                (KernelTable { buckets, len: OnceLock::new() }, argument)
            })
        })
    }

    /// As [`KernelTable::capacity`].
    pub fn capacity(&self) -> usize {
        Buckets::<K, V, A>::SHAPE.capacity(self.argument().buckets as u32)
    }

    /// As [`KernelTable::failures`], after the work that is queued on the table. It costs one small copy.
    ///
    /// # Errors
    /// [`Error::TableDamaged`], [`Error::Capturing`], or [`Error::Driver`] if a kernel or a copy failed.
    pub fn failures(&self) -> Result<u64> {
        self.reports("`failures`")?.failures()
    }

    /// Counts the entries with a kernel on the home stream, and waits for it. The first such kernel in a context
    /// has to be loaded, for which the driver may wait for all running ones.
    ///
    /// # Errors
    /// [`Error::Capturing`], or [`Error::Driver`] if a kernel or a copy failed.
    pub fn count(&mut self) -> Result<usize> {
        const OPERATION: &str = "counting a table";
        let table = self.argument();
        let result = table.address() + offset_of!(Reports, count) as u64;
        let home = self.begin_uncaptured(Access::Write, OPERATION)?;
        // SAFETY: the result lies in the table, which the kernel otherwise reads, and its other uses come first.
        unsafe {
            home.zero(result, size_of::<u64>())?;
            Self::launch(c"count", home, table, [result, 0, 0])?;
        }
        Ok(self.reports(OPERATION)?.count as usize)
    }

    /// As [`KernelTable::clear`], on the home stream. It does not wait, and can be captured.
    ///
    /// # Errors
    /// [`Error::Driver`].
    pub fn clear(&mut self) -> Result<()> {
        let table = self.argument();
        let bytes = Buckets::<K, V, A>::SHAPE.header(table.buckets as u32);
        // SAFETY: those are the table's bytes, and its other uses come first.
        unsafe { self.begin(Access::Write)?.zero(table.address(), bytes) }
    }

    /// As [`KernelTable::reserve`], with kernels on the home stream, for which it waits. The failures keep their count.
    ///
    /// # Errors
    /// The table stays as it was. [`Error::HeldByGraph`] if it would have to grow, and otherwise as for
    /// [`with_capacity`](Self::with_capacity) and [`count`](Self::count).
    pub fn reserve(&mut self, additional: usize) -> Result<()> {
        grow_for(self.count()?.saturating_add(additional), self.capacity(), |capacity| self.rebuild(capacity))
    }

    /// Lets kernels on several streams use the table at once. `launch` queues them on `streams`, with the table
    /// that it is given as their argument. They follow its earlier uses, and its later uses follow them all.
    ///
    /// ```no_run
    /// # use cuda_allocator::{cudarc::driver::*, KernelTable, OnDevice, PinnedAlloc, Result};
    /// # fn run(
    /// #     mut table: OnDevice<KernelTable<u64, u64, PinnedAlloc>>, kernel: &CudaFunction, config: LaunchConfig,
    /// #     left: &CudaStream, right: &CudaStream,
    /// # ) -> Result<()> {
    /// // SAFETY: the argument matches the kernel's, and both streams were named.
    /// table.on_streams(&[left, right], |table| unsafe {
    ///     left.launch_builder(kernel).arg(&table).launch(config)?;
    ///     right.launch_builder(kernel).arg(&table).launch(config)
    /// })??;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::WrongDevice`] for a stream of another GPU than the home's, [`Error::Capturing`] if the home or one of
    /// the streams captures a graph, or [`Error::Driver`]. `launch` is then not called.
    pub fn on_streams<R>(
        &mut self,
        streams: &[&CudaStream],
        launch: impl FnOnce(RawTable) -> R,
    ) -> Result<R> {
        let table = self.argument();
        let _guards = self.begin_writers(streams, "`on_streams`")?;
        Ok(launch(table))
    }

    fn rebuild(&mut self, capacity: usize) -> Result<()> {
        const OPERATION: &str = "growing a table";
        self.refuse_if_held(OPERATION)?;
        let (old, mut seed) = (self.argument(), self.argument().seed);
        loop {
            seed = next_seed(seed);
            let mut rebuilt = Self::with_seed(self.handle().clone(), capacity, seed, self.stream())?;
            let new = rebuilt.argument();
            let home = self.begin_uncaptured(Access::Read, OPERATION)?;
            // SAFETY: both tables have this shape and this home, and their other uses come first.
            unsafe { Self::launch(c"rehash", home, old, bytemuck::cast(new)) }?;
            if rebuilt.failures()? == 0 {
                // SAFETY: as above, and the reports start each table.
                unsafe { home.copy(new.address(), old.address(), size_of::<Reports>()) }?;
                mem::swap(self, &mut rebuilt);
                return Ok(());
            }
        }
    }

    fn reports(&self, operation: &'static str) -> Result<Reports> {
        self.download_start(operation)
    }

    /// Launches a kernel of `kernels.cu`, with a thread for each of the table's buckets.
    ///
    /// # Safety
    /// The table has this type's shape, and it and `more` are sound for that kernel on that stream.
    unsafe fn launch(name: &CStr, stream: StreamRef<'_>, table: RawTable, more: [u64; 3]) -> Result<()> {
        let kernel = PTX.load(stream.context())?.kernel(name)?;
        let ([a, b, c], shape) = (more, Buckets::<K, V, A>::SHAPE);
        let arguments =
            [table.first_bucket, table.buckets, shape.key_bytes as u64, shape.value_bytes as u64, a, b, c];
        // SAFETY: the caller's promise, and both kernels take these seven words.
        unsafe {
            kernel.launch(stream, (table.buckets as u32).div_ceil(BLOCK_THREADS), BLOCK_THREADS, arguments)
        }
    }
}

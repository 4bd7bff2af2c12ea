//! Brings parts of a heap to the host, with the kernels of `kernels.cu` where plain copies would be slow.

pub(super) mod census;
pub(super) mod digest;
pub(super) mod guards;
pub(super) mod records;
pub(super) mod results;
mod snapshot;
pub(super) mod stats;

use std::sync::{Mutex, MutexGuard, PoisonError};

use bytemuck::AnyBitPattern;

use super::{
    inspect::{census::Census, digest::Digest},
    layout::{Control, GROUP_PAGES, Joined, Page, Region},
};
use crate::{
    error::{Error, Result},
    sys::{
        driver::{
            Context,
            module::{EmbeddedPtx, Kernel},
            stream::StreamRef,
        },
        try_with_capacity,
    },
};

static PTX: EmbeddedPtx = EmbeddedPtx::new(concat!(include_str!("../../../ptx/inspect.ptx"), "\0"));

/// Up to this many pieces are copied one by one. That is quick enough, and needs no idle multiprocessor.
const FEW_PIECES: usize = 16;
const GATHER_THREADS: usize = 256;

/// A piece as the `gather` kernel takes it: its address, and where it starts in the output.
type PackedPiece = [u64; 2];

/// The kernels of one context, and the scratch memory that all its heaps share.
#[derive(Debug)]
pub(crate) struct Kernels {
    digest: Kernel,
    audit: Kernel,
    gather: Kernel,
    pub(super) lists: ListKernels,
    scratch: u64,
    scratch_bytes: usize,
}

/// The kernels of `gather.cuh`.
#[derive(Debug)]
pub(crate) struct ListKernels {
    pub(crate) measure: Kernel,
    pub(crate) sum_tiles: Kernel,
    pub(crate) place: Kernel,
    pub(crate) copy: Kernel,
}

impl Kernels {
    /// The first call for a context may wait for that context's kernels.
    pub(crate) fn load(context: &Context) -> Result<Self> {
        let module = PTX.load(context)?;
        let (scratch, scratch_bytes) = module.variable(c"scratch")?;
        Ok(Self {
            digest: module.kernel(c"digest")?,
            audit: module.kernel(c"audit")?,
            gather: module.kernel(c"gather")?,
            lists: ListKernels {
                measure: module.kernel(c"measure_lists")?,
                sum_tiles: module.kernel(c"sum_tiles")?,
                place: module.kernel(c"place_lists")?,
                copy: module.kernel(c"copy_lists")?,
            },
            scratch,
            scratch_bytes,
        })
    }
}

/// Bytes of a heap's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Piece {
    pub(super) address: u64,
    pub(super) len: usize,
}

/// How many of `pieces` fit in `room` bytes, each with its entry in the kernel's list. At least one.
fn next_batch(pieces: &[Piece], mut room: usize) -> usize {
    let fits = |piece: &&Piece| {
        let left = room.checked_sub(piece.len + size_of::<PackedPiece>());
        left.inspect(|&left| room = left).is_some()
    };
    pieces.iter().take_while(fits).count().max(1)
}

/// Reads one heap through one stream. Each call waits for that stream and for no other.
#[derive(Debug)]
pub(super) struct Inspector<'a> {
    region: Region,
    kernels: &'a Kernels,
    stream: StreamRef<'a>,
}

impl<'a> Inspector<'a> {
    /// # Safety
    /// `region` is mapped while this lives, and it, `kernels` and `stream` are of one context.
    pub(super) unsafe fn new(region: Region, kernels: &'a Kernels, stream: StreamRef<'a>) -> Self {
        Self { region, kernels, stream }
    }

    pub(super) fn region(&self) -> &Region {
        &self.region
    }

    pub(super) fn control(&self) -> Result<Control> {
        let piece = Piece { address: self.region.control_address(), len: size_of::<Control>() };
        // SAFETY: the control block lies in the heap's memory.
        Ok(unsafe { self.gather(&[piece], 1) }?[0])
    }

    /// The records of `pages`, in that order.
    ///
    /// # Panics
    /// If the heap does not have one of them.
    pub(super) fn records(&self, pages: &[usize]) -> Result<Vec<Page>> {
        // SAFETY: each of the heap's pages has a record there.
        unsafe { self.one_for_each(pages, Region::record_address) }
    }

    /// The starts of `pages`, as [`Self::records`] gives their records.
    pub(super) fn joined(&self, pages: &[usize]) -> Result<Vec<Joined>> {
        // SAFETY: a page is longer than that.
        unsafe { self.one_for_each(pages, Region::page_address) }
    }

    /// # Safety
    /// For each page that the heap has, a `T` at `address` lies in the heap's memory.
    unsafe fn one_for_each<T: AnyBitPattern>(
        &self,
        pages: &[usize],
        address: fn(&Region, usize) -> u64,
    ) -> Result<Vec<T>> {
        assert!(pages.iter().all(|&page| page < self.region.pages as usize));
        let mut pieces = try_vec(pages.len())?;
        pieces.extend(
            pages.iter().map(|&page| Piece { address: address(&self.region, page), len: size_of::<T>() }),
        );
        // SAFETY: the heap has these pages, and there is a piece for each element.
        unsafe { self.gather(&pieces, pages.len()) }
    }

    pub(super) fn census(&self) -> Result<Census> {
        let control = self.control()?;
        let quarantined = self.audit(&control.checks)?;
        Ok(Census { region: self.region, control, digests: self.digests()?, quarantined })
    }

    /// A digest of every group.
    fn digests(&self) -> Result<Vec<Digest>> {
        let Kernels { digest, scratch, scratch_bytes, .. } = self.kernels;
        let (groups, batch) = (self.region.groups(), scratch_bytes / size_of::<Digest>());
        let mut digests = try_vec::<Digest>(groups)?;
        for first in (0..groups).step_by(batch) {
            let count = batch.min(groups - first);
            let _scratch = self.lock_scratch();
            // SAFETY: the heap has these groups, and the scratch and the vector have room for their digests.
            self.finish(unsafe {
                let arguments = [self.region.group_address(0), first as u64, self.region.pages.into()];
                let to = digests.as_mut_ptr().add(first).cast();
                digest
                    .launch(self.stream, count as u32, GROUP_PAGES as u32, arguments)
                    .and_then(|()| self.stream.download(to, *scratch, count * size_of::<Digest>()))
            })?;
        }
        // SAFETY: the copies have written them all, and any bytes are a digest.
        unsafe { digests.set_len(groups) };
        Ok(digests)
    }

    /// The bytes of `pieces`, end to end.
    ///
    /// # Safety
    /// The pieces lie in the heap's memory, and add up to `len` elements unless those overflow a `Vec`.
    pub(super) unsafe fn gather<T: AnyBitPattern>(&self, mut pieces: &[Piece], len: usize) -> Result<Vec<T>> {
        let mut values = try_vec::<T>(len)?;
        let mut to = values.as_mut_ptr().cast::<u8>();
        while size_of::<T>() > 0 && !pieces.is_empty() {
            let batch;
            (batch, pieces) = pieces.split_at(next_batch(pieces, self.kernels.scratch_bytes));
            // SAFETY: the caller's promise, and a batch of several pieces fits the scratch.
            to = unsafe {
                if batch.len() > FEW_PIECES { self.pack(batch, to) } else { self.copy(batch, to) }
            }?;
        }
        // SAFETY: the pieces have written every byte, and any bytes are a `T`.
        unsafe { values.set_len(len) };
        Ok(values)
    }

    /// Brings each piece over by itself, and gives the end of what it wrote.
    ///
    /// # Safety
    /// The pieces lie in the heap's memory, and `to` has room for them all.
    unsafe fn copy(&self, pieces: &[Piece], mut to: *mut u8) -> Result<*mut u8> {
        self.finish(pieces.iter().filter(|piece| piece.len > 0).try_for_each(|piece| {
            let start = to;
            to = to.wrapping_add(piece.len);
            // SAFETY: the caller's promise, and the copy is waited for.
            unsafe { self.stream.download(start, piece.address, piece.len) }
        }))?;
        Ok(to)
    }

    /// As [`Self::copy`], but the GPU packs the pieces, and they come over as one.
    ///
    /// # Safety
    /// As for [`Self::copy`], and the pieces fit the scratch together with their list.
    unsafe fn pack(&self, pieces: &[Piece], to: *mut u8) -> Result<*mut u8> {
        let Kernels { gather, scratch, .. } = self.kernels;
        let (mut list, mut bytes) = (try_vec::<PackedPiece>(pieces.len())?, 0);
        for piece in pieces {
            list.push([piece.address, bytes as u64]);
            bytes += piece.len;
        }
        if bytes == 0 {
            return Ok(to);
        }
        let (list_bytes, blocks) = (size_of_val(&list[..]), bytes.div_ceil(GATHER_THREADS) as u32);
        let arguments = [list.len() as u64, bytes as u64];
        let _scratch = self.lock_scratch();
        // SAFETY: the caller's promise, and the list lives until the stream has been waited for.
        self.finish(unsafe {
            (self.stream.upload(*scratch, list.as_ptr().cast(), list_bytes))
                .and_then(|()| gather.launch(self.stream, blocks, GATHER_THREADS as u32, arguments))
                .and_then(|()| self.stream.download(to, scratch + list_bytes as u64, bytes))
        })?;
        Ok(to.wrapping_add(bytes))
    }

    /// Waits even if queueing failed halfway, so that no work outlives its memory or its turn at the scratch.
    fn finish(&self, queued: Result<()>) -> Result<()> {
        queued.and(self.stream.synchronize())
    }

    /// A lock for each GPU covers the scratch of all its contexts, and lets no GPU hold up another.
    fn lock_scratch(&self) -> MutexGuard<'static, ()> {
        static LOCKS: [Mutex<()>; 64] = [const { Mutex::new(()) }; 64];
        let gpu = self.stream.context().cudarc().ordinal();
        LOCKS[gpu % LOCKS.len()].lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// An empty vector with room for `len` elements.
pub(super) fn try_vec<T>(len: usize) -> Result<Vec<T>> {
    let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize);
    bytes.ok_or(Error::SizeOverflow { count: len, element_size: size_of::<T>() })?;
    try_with_capacity(len)
}

#[cfg(test)]
mod tests {
    use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

    use super::*;
    use crate::{
        alloc::DeviceArenaAlloc,
        heap::{
            KernelHeap,
            inspect::digest::model,
            layout::{CHUNKS, Group, State},
        },
        sys::device::Device,
    };

    #[test]
    fn a_batch_fits_the_scratch_unless_it_is_one_piece() {
        let pieces = |lens: &[usize]| lens.iter().map(|&len| Piece { address: 0, len }).collect::<Vec<_>>();
        assert_eq!(next_batch(&pieces(&[100; 1000]), 1160), 10);
        assert_eq!(next_batch(&pieces(&[100; 1000]), 1159), 9);
        assert_eq!(next_batch(&pieces(&[1 << 30, 16]), 1160), 1);
        assert_eq!(next_batch(&pieces(&[16, 16, 1 << 30, 16]), 1160), 2);
    }

    fn overwrite(inspector: &Inspector<'_>, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the tests name memory of their own heap, and the copy is waited for.
        inspector.finish(unsafe { inspector.stream.upload(address, bytes.as_ptr(), bytes.len()) })
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn the_kernel_digests_garbage_as_the_model_does() -> Result<()> {
        // More groups than one launch takes.
        let heap = KernelHeap::new(&DeviceArenaAlloc::new(&Device::cuda(0)?)?, 10 << 30)?;
        let (inspector, mut random) = (heap.inspect()?, fastrand::Rng::with_seed(1));
        let mut groups = vec![Group::zeroed(); inspector.region.groups()];
        for (index, group) in groups.iter_mut().enumerate() {
            // Some groups are sparse, so that bitmaps end anywhere.
            let rarity = [1, 2, 50][index % 3];
            for word in cast_slice_mut::<_, u32>(std::slice::from_mut(group)) {
                *word = if random.u32(..rarity) == 0 { random.u32(..) >> random.u32(..32) } else { 0 };
            }
            overwrite(&inspector, inspector.region.group_address(index), bytemuck::bytes_of(group))?;
        }
        let is_chunks =
            |&page: &usize| CHUNKS.contains(&State(groups[page / 64].pages[page % 64].state).kind());
        let chunks: Vec<_> = (0..inspector.region.pages as usize).filter(is_chunks).collect();
        let joined: Joined = std::array::from_fn(|_| random.u64(..));
        for &page in &chunks {
            overwrite(&inspector, inspector.region.page_address(page), cast_slice(&joined))?;
        }
        let joined_at = |page| chunks.binary_search(&page).map_or([0; 64], |_| joined);
        let (digests, expected) = (inspector.digests()?, model(&groups, joined_at));
        assert_eq!(digests.len(), expected.len());
        digests.iter().zip(&expected).for_each(|(digest, expected)| assert_eq!(digest, expected));
        assert!(matches!(heap.stats(), Err(Error::HeapDamaged { .. })));
        Ok(())
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn pieces_of_any_length_and_number_arrive_in_order() -> Result<()> {
        let heap = KernelHeap::new(&DeviceArenaAlloc::new(&Device::cuda(0)?)?, 16 << 20)?;
        let (inspector, mut random) = (heap.inspect()?, fastrand::Rng::with_seed(2));
        let words: Vec<_> = (0..1 << 20).map(|_| random.u64(..)).collect();
        let (memory, base) = (cast_slice::<_, u8>(&words), inspector.region.base);
        overwrite(&inspector, base, memory)?;
        for (count, longest) in
            [(0, 1), (16, 99), (17, 99), (99, 1), (300_000, 9), (999, 20_000), (9, 4 << 20)]
        {
            let mut range = || (random.usize(..4 << 20), random.usize(..longest));
            let ranges: Vec<_> = (0..count).map(|_| range()).collect();
            let pieces: Vec<_> =
                ranges.iter().map(|&(at, len)| Piece { address: base + at as u64, len }).collect();
            let expected = ranges.iter().map(|&(at, len)| &memory[at..at + len]).collect::<Vec<_>>().concat();
            // SAFETY: the pieces lie in the heap's first 8 MiB.
            let gathered = unsafe { inspector.gather::<u8>(&pieces, expected.len()) }?;
            assert!(gathered == expected, "{count} pieces");
        }
        Ok(())
    }
}

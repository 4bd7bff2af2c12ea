//! Reading what kernels left in a heap.

use std::{fmt, marker::PhantomData, mem::MaybeUninit};

use bytemuck::{AnyBitPattern, Pod, Zeroable};
use cudarc::driver::{DeviceRepr, ValidAsZeroBits};

use super::{
    census::live_block_size,
    heap::{KernelHeap, try_vec},
};
use crate::{Error, Result, driver::linear};

/// The most that one transfer brings over to pick blocks out of.
const WINDOW_BYTES: u64 = 64 << 20;
/// A gap between blocks that costs more to copy than a new transfer does to start.
const WIDEST_GAP: u64 = 1 << 20;

/// A kernel's `cuda_allocator::Vector<T>`, as the CPU sees it. All zeros is an empty one.
///
/// Give a kernel an array of them to fill, and then pass it to [`KernelHeap::read_vectors`].
#[repr(C)]
pub struct KernelVector<T> {
    address: u64,
    len: u32,
    capacity: u32,
    elements: PhantomData<fn() -> T>,
}

impl<T> KernelVector<T> {
    /// The device address of the elements, or 0 while the vector has no block.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl<T> Clone for KernelVector<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for KernelVector<T> {}

impl<T> Default for KernelVector<T> {
    fn default() -> Self {
        Self::zeroed()
    }
}

impl<T> fmt::Debug for KernelVector<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "KernelVector({} of {} at {:#x})", self.len, self.capacity, self.address)
    }
}

// SAFETY: it is three `repr(C)` integers with no padding, and every read checks what they say.
unsafe impl<T> Zeroable for KernelVector<T> {}
// SAFETY: as above.
unsafe impl<T: 'static> Pod for KernelVector<T> {}
// SAFETY: as above.
unsafe impl<T> DeviceRepr for KernelVector<T> {}
// SAFETY: as above.
unsafe impl<T> ValidAsZeroBits for KernelVector<T> {}

static_assertions::const_assert_eq!(size_of::<KernelVector<u8>>(), 16);
static_assertions::const_assert_eq!(std::mem::offset_of!(KernelVector<u8>, len), 8);

/// Many vectors in one: vector `i` is `values[offsets[i]..offsets[i + 1]]`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Jagged<T> {
    /// Where each vector starts, and then where the last one ends.
    pub offsets: Vec<usize>,
    /// The elements of all the vectors, in order.
    pub values: Vec<T>,
}

impl<T> Jagged<T> {
    /// The elements of vector `index`, if there is one.
    pub fn get(&self, index: usize) -> Option<&[T]> {
        self.values.get(*self.offsets.get(index)?..*self.offsets.get(index.checked_add(1)?)?)
    }
}

/// Bytes of a live block, and their place in the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Piece {
    address: u64,
    len: usize,
    destination: usize,
}

impl Piece {
    fn new<T>(address: u64, size: usize, count: usize, destination: usize) -> Result<Self> {
        match count.saturating_mul(size_of::<T>()) {
            len if len <= size => Ok(Self { address, len, destination }),
            len => Err(Error::BlockTooShort { address, size: size as u64, requested: len as u64 }),
        }
    }

    fn end(&self) -> u64 {
        self.address + self.len as u64
    }
}

/// How many of `pieces`, which are sorted, come over with the first, and the address where they end.
fn next_transfer(pieces: &[Piece]) -> (usize, u64) {
    let (start, mut end) = (pieces[0].address, pieces[0].end());
    let followers = pieces[1..].iter().take_while(|piece| {
        let joins = piece.address <= end + WIDEST_GAP && end.max(piece.end()) - start <= WINDOW_BYTES;
        if joins {
            end = end.max(piece.end());
        }
        joins
    });
    (1 + followers.count(), end)
}

impl KernelHeap {
    /// The first `len` elements of the live block at `address`, which a kernel got from this heap.
    ///
    /// # Errors
    /// [`Error::NotABlock`] for any other address, [`Error::BlockTooShort`], [`Error::System`] if the
    /// result does not fit in memory, and otherwise as for [`reset`](Self::reset).
    pub fn read<T: AnyBitPattern>(&self, address: u64, len: usize) -> Result<Vec<T>> {
        self.wait()?;
        // SAFETY: `live_block_size` asks only for pages that the heap has.
        let record = |page: usize| unsafe { self.fetch(self.region().record_address(page)) };
        let size = live_block_size(self.region(), address, record)?;
        let piece = Piece::new::<T>(address, size, len, 0)?;
        // SAFETY: the piece is within the heap's pages, and is all of the result.
        unsafe { self.gather(&mut [piece], len) }
    }

    /// The elements of every vector. Blocks that lie near each other come over together, in
    /// transfers of up to 64 MiB, so a million small vectors take only a few.
    ///
    /// # Errors
    /// As for [`read`](Self::read), for the first vector that has elements and is not in a live
    /// block, and [`Error::SizeOverflow`] if their lengths add up to more than a `Vec` can hold.
    pub fn read_vectors<T: AnyBitPattern>(&self, vectors: &[KernelVector<T>]) -> Result<Jagged<T>> {
        let metadata = self.metadata()?;
        let (mut offsets, mut pieces) = (try_vec(vectors.len() + 1)?, try_vec(vectors.len())?);
        let mut total = 0usize;
        for vector in vectors {
            offsets.push(total);
            if !vector.is_empty() {
                let size = live_block_size(self.region(), vector.address, |page| Ok(*metadata.page(page)))?;
                // If this saturates, `gather` refuses the total before it looks at a piece.
                let destination = total.saturating_mul(size_of::<T>());
                pieces.push(Piece::new::<T>(vector.address, size, vector.len(), destination)?);
                total = total.saturating_add(vector.len());
            }
        }
        offsets.push(total);
        // SAFETY: the pieces are within the heap's pages, and lie end to end in the result.
        Ok(Jagged { offsets, values: unsafe { self.gather(&mut pieces, total) }? })
    }

    /// # Safety
    /// The pieces are within the heap's pages, and their destinations exactly cover `len` elements.
    unsafe fn gather<T: AnyBitPattern>(&self, pieces: &mut [Piece], len: usize) -> Result<Vec<T>> {
        let mut values = try_vec::<T>(len)?;
        let output = values.as_mut_ptr().cast::<MaybeUninit<u8>>();
        let mut window = Vec::<MaybeUninit<u8>>::new();
        pieces.sort_unstable_by_key(|piece| piece.address);
        let mut rest = &*pieces;
        while let Some(first) = rest.first() {
            let (count, end) = next_transfer(rest);
            let bytes = (end - first.address) as usize;
            if count > 1 && bytes > window.capacity() {
                window = try_vec(bytes)?;
            }
            // SAFETY: the heap's pages are contiguous, so what lies between two pieces is mapped too. The
            // window holds `bytes`, and each destination is within `values`.
            unsafe {
                let to = if count == 1 { output.add(first.destination) } else { window.as_mut_ptr() };
                linear::download(self.context(), first.address, to.cast(), bytes)?;
                for piece in rest[..count].iter().filter(|_| count > 1) {
                    let from = to.add((piece.address - first.address) as usize);
                    from.copy_to_nonoverlapping(output.add(piece.destination), piece.len);
                }
            }
            rest = &rest[count..];
        }
        // SAFETY: the pieces have written every byte, and any bytes are a `T`.
        unsafe { values.set_len(len) };
        Ok(values)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn transfers(pieces: impl IntoIterator<Item = (u64, usize)>) -> Vec<(usize, u64)> {
        let pieces: Vec<_> =
            pieces.into_iter().map(|(address, len)| Piece { address, len, destination: 0 }).collect();
        let (mut rest, mut transfers) = (&pieces[..], Vec::new());
        while !rest.is_empty() {
            let (count, end) = next_transfer(rest);
            transfers.push((count, end));
            rest = &rest[count..];
        }
        transfers
    }

    #[test]
    fn a_million_neighbours_take_a_few_transfers() {
        assert_eq!(transfers((0..1_000_000).map(|index| (index * 256, 100))).len(), 4);
    }

    #[test]
    fn distant_long_and_repeated_pieces_are_covered() {
        assert_eq!(transfers([(0, 16), (8 << 20, 16)]), [(1, 16), (1, (8 << 20) + 16)]);
        assert_eq!(transfers([(0, 100), (0, 16)]), [(2, 100)]);
        assert_eq!(transfers([(0, 1 << 30), (0, 16)]), [(1, 1 << 30), (1, 16)]);
    }
}

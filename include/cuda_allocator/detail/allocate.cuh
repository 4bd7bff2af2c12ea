// `malloc` for a warp. Lanes that want one class are peers, whose leader reserves for all of them, and the
// leaders of different classes work side by side.
#pragma once

#include "cuda_allocator/detail/large.cuh"
#include "cuda_allocator/detail/reserving.cuh"

namespace cuda_allocator {
namespace detail {

constexpr size_t TOO_LARGE = ~size_t(0);

// Every lane of `lanes` calls this together. Null if it has no reservation.
CUDA_ALLOCATOR_FN void* claim_block(Region region, u32 lanes, Reservation own, SizeClass size) {
  u32 slot = claim_slots(region, lanes, own);
  if (slot != NO_SLOT) return region.address(own.page, slot * size.units);
  // The caller may try again until a lane that was served frees its block, and that lane waits until all here yield.
  region.yield();
  return nullptr;
}

CUDA_ALLOCATOR_LEAF(void*, claim_block, (Region region, u32 lanes, Reservation own, SizeClass size),
                    (region, lanes, own, size))

// A block of at least `bytes`, or null. It is aligned to every power of two, up to a page, that
// divides `bytes`.
CUDA_ALLOCATOR_FN void* allocate(Region region, size_t bytes) {
  SizeClass size = SizeClass::of_bytes(region, smaller<size_t>(bytes, LARGEST_CLASS_BYTES));
  if (!size.is_whole_pages()) {
    Progress progress = reserve_slot(region, size);
    // The size comes back from the request, so that no register holds it meanwhile.
    size = progress.request.size();
    void* block = claim_block_out_of_line(region, progress.lanes, progress.own, size);
    if (block || size.is_small()) return block;
    // Where a slab of many pages does not fit, the block alone still may.
    bytes = size.bytes();
  }
  return allocate_large(region, pages_for(bytes), 1);
}

// Null also if `alignment` is no power of two.
CUDA_ALLOCATOR_FN void* allocate_aligned(Region region, size_t alignment, size_t bytes) {
  if (!alignment || alignment & (alignment - 1)) return nullptr;
  if (alignment > PAGE_BYTES) return allocate_large(region, pages_for(bytes), pages_for(alignment));
  return allocate(region, (smaller(bytes ? bytes - 1 : 0, TOO_LARGE / 2) | (alignment - 1)) + 1);
}

// Adds the calling lanes to a counter.
CUDA_ALLOCATOR_FN void tally(Counter& counter) {
  u32 peers = match_address(active_lanes(), u64(&counter));
  if (rank_in(peers) == 0) increase(&counter.value, u64(count_ones(peers)));
}

}  // namespace detail
}  // namespace cuda_allocator

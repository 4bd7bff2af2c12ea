// `malloc` for a warp. Lanes that want one class are peers, whose leader reserves for all of them, and the
// leaders of different classes work side by side.
#pragma once

#include "cuda_allocator/detail/large.cuh"
#include "cuda_allocator/detail/reserving.cuh"

namespace cuda_allocator {
namespace detail {

constexpr size_t TOO_LARGE = ~size_t(0);

CUDA_ALLOCATOR_FN void* allocate_slot(Region region, SizeClass size) {
  u32 lanes = active_lanes(), peers = match(lanes, size.units) & match_address(lanes, u64(region.base));
  Request request = Request::of(size.kind(), row_for(region, size, count_ones(peers)));
  u32 hint = size.fills_whole_slabs(count_ones(peers)) ? VACANT : load<relaxed>(request.hint(region));
  Reserving reserving = {region, lanes, peers, request, hint};
  reserving.run();

  u32 slot = claim_slots(region, reserving.lanes, reserving.own);
  return slot == NO_SLOT ? nullptr : region.address(reserving.own.page, slot * reserving.request.size().units);
}

// A block of at least `bytes`, or null. It is aligned to every power of two, up to a page, that
// divides `bytes`.
CUDA_ALLOCATOR_FN void* allocate(Region region, size_t bytes) {
  SizeClass size = SizeClass::of_bytes(region, smaller<size_t>(bytes, LARGEST_CLASS_BYTES));
  u32 pages = size.is_small() ? 0 : recomputed(pages_for(bytes));
  void* block = size.is_whole_pages() ? nullptr : allocate_slot(region, size);
  // Where a slab of many pages does not fit, the block alone still may.
  if (!block && pages) block = allocate_large(region, pages, 1);
  return block;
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
  if (rank_in(peers) == 0) fetch_add<relaxed>(&counter.value, u64(count_ones(peers)));
}

}  // namespace detail
}  // namespace cuda_allocator

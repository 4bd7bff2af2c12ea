// Blocks of whole pages.
#pragma once

#include "cuda_allocator/detail/pages.cuh"
#include "cuda_allocator/detail/slots.cuh"

namespace cuda_allocator {
namespace detail {

// More than any heap has, if `bytes` is. A `Region` from before growth can meet blocks longer than itself.
CUDA_ALLOCATOR_FN u32 pages_for(size_t bytes) {
  return smaller<u64>(bytes ? (bytes - 1) / PAGE_BYTES : 0, State::MOST_PAGES) + 1;
}

// Makes claimed pages a live block. The first page's last user may not have cleared its bit yet. If it never
// does, the heap is damaged: this gives null, and the pages stay out of use.
CUDA_ALLOCATOR_FN void* open_large(Region region, u32 page, u32 pages) {
  fetch_add<relaxed>(&region.page(page)->state, State::shape(LARGE, pages) + 1);
#pragma unroll 1
  for (u32 looks = 0; fetch_or<relaxed>(&region.page(page)->taken[0], 1u) & 1; looks++) {
    if (!pause_for_bit(region, looks)) return report_damage(region, page), nullptr;
  }
  return region.address(page, 0);
}

CUDA_ALLOCATOR_FN void return_pages(Region region, u32 page, u32 pages) {
  release_fence();
  Buddy::free<Cursors::follow>(region, page, pages);
}

// `alignment` is a power of two, in pages.
CUDA_ALLOCATOR_FN void* allocate_large(Region region, u32 pages, u32 alignment) {
  u32 page;
#pragma unroll 1
  do page = take_pages(region, for_large_block, pages + alignment - 1);
  while (page == TRY_AGAIN);
  if (page == NO_PAGE) return nullptr;
  u32 before = -u32(u64(region.address(page, 0)) / PAGE_BYTES) & (alignment - 1), after = alignment - 1 - before;
  if (before) return_pages(region, page, before);
  if (after) return_pages(region, page + before + pages, after);
  return open_large(region, page + before, pages);
}

// Whether the heap reaches to `end`. One that grows does so for it, if nothing lies from `first` on. A vector that
// doubles would otherwise leave as much memory behind it as it has.
CUDA_ALLOCATOR_FN bool reaches(Region region, u32 first, u32 end) {
#pragma unroll 1
  for (;;) {
    Extent seen = Extent::of(region);
    Region now = seen.applied_to(region);
    if (end <= now.pages) return true;
    if (!region.grows || free_at_end(now, now.pages - first) < now.pages - first) return false;
    if (!await_pages(now, seen, end - now.pages, ONLY_AT_END)) return false;
  }
}

// Returns the block's last pages, or claims the free pages after it.
CUDA_ALLOCATOR_OUTLINED bool resize_large(Region region, u32 page, u32 from, u32 to) {
  if (to > from && !(reaches(region, page + from, page + to) && claim_place(region, page + from, page + to)))
    return false;
  fetch_add<relaxed>(&region.page(page)->state, State::shape(0, to) - State::shape(0, from));
  if (to < from) return_pages(region, page + to, from - to);
  return true;
}

}  // namespace detail
}  // namespace cuda_allocator

// Taking pages for a slab or a large block, from the heap or else from the host.
#pragma once

#include "cuda_allocator/detail/more_pages.cuh"
#include "cuda_allocator/detail/page_search.cuh"

namespace cuda_allocator {
namespace detail {

// Whether a search for a slab's pages might succeed.
CUDA_ALLOCATOR_FN u32 may_have_pages(Region region, u32 length) {
  if (region.grows && !cannot_grow_now(region)) return true;
  region = present(region);
  return !opaque(PageSet::kept(region).looks_empty()) || Evictions::of<relaxed>(region).under_way() ||
         Buddy{region, top}.may_have_run(ranks_reached(length) - 1);
}

// Whether the top cursor has run out among kept slabs, in a heap that can easily be larger. Its strides leave free pages
// behind there, and searching for those makes a repeated burst a third slower. Beyond 2 GiB, kept slabs are too few for that.
CUDA_ALLOCATOR_FN bool is_cramped(Region region) {
  constexpr u32 ROOMY_GROUPS = 512;
  return region.groups() < ROOMY_GROUPS && load<relaxed>(Buddy{region, top}.cursor()) >= region.pages &&
         load<relaxed>(PageSet::kept(region).word(PageSet::TOP, 0));
}

// Pages for a slab that is to be kept, or NO_PAGE. They lie among the other kept slabs, and in one group, as `trim` needs.
// Such slabs leave gaps at the ends of groups, and stay where they are when they fill, so they keep to the top eighth.
CUDA_ALLOCATOR_FN u32 take_pages_to_keep(Region region, u32 length) {
  if (load<relaxed>(Buddy{region, top}.cursor()) > region.pages / 8) return NO_PAGE;
  return Buddy{Extent::of(region).applied_to(region), top}.claim_by_strides(length);
}

// What `take_pages` gives after a wait for the host. A loop within the function would nest too deep for the GPU's 16
// convergence barriers, and spilling some makes churn a twentieth slower.
constexpr u32 TRY_AGAIN = NO_PAGE - 1;

// The first page of `length` pages, now claimed, or NO_PAGE. A heap that grows asks the host when its search fails.
//
// While memory is plentiful it grows rather than evict a kept slab for another. Otherwise a few threads would settle in
// a heap that is just large enough, and open a slab for almost every call.
CUDA_ALLOCATOR_ONE_COPY u32 take_pages(Region region, u32 use, u32 length) {
  enum { seen, wanted };
  Parked<2> parked;
  Extent extent = Extent::of(region);
  region = extent.applied_to(region);
  if (u32 page = end_for(use, length) == top ? Buddy{region, top}.claim_by_strides(1) : NO_PAGE; page != NO_PAGE)
    return page;
  bool spares = end_for(use, length) == top && extent.has_plenty() && !is_host_overdue(region);
  parked[seen] = extent.published, parked[wanted] = length;
  u32 page = spares && is_cramped(region) ? NO_PAGE : find_pages(region, use, length, !spares);
  if (page != NO_PAGE || !parked[seen]) return page;
  length = parked[wanted];
  // A refusal takes the plenty away, which ends the wait as a grant does.
  return await_pages(region, {parked[seen]}, length - free_at_end(region, length - 1), length) ? TRY_AGAIN : NO_PAGE;
}

}  // namespace detail
}  // namespace cuda_allocator

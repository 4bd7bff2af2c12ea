// Finding and claiming a run of pages among those that the heap has now.
#pragma once

#include "cuda_allocator/detail/eviction.cuh"

namespace cuda_allocator {
namespace detail {

enum Use : u32 { for_large_block, for_slab };

// A slab of several pages comes from the bottom. Among the kept slabs at the top, a few such would slow every opening.
CUDA_ALLOCATOR_FN End end_for(u32 use, u32 length) { return use == for_slab && length == 1 ? top : bottom; }

// A search loses a run only to a thread that is claiming one, but two long runs can defeat each other.
constexpr u32 MOST_LOST_RUNS = 4096;

// An emptied heap needs only a few. Among live slabs they gain nothing, and one request should not pay for thousands.
constexpr u32 MOST_REWINDS = 16;

// Others may keep slabs as fast as a thread evicts them, so it stops after a pass for each page and each lost run.
CUDA_ALLOCATOR_FN u32 most_evicting_passes(Region region) { return region.pages + MOST_LOST_RUNS; }

// The position of a free run at or after `start`, or else before it, or NO_PAGE.
//
// The index misses a run that is divided between two groups. One of the two parts is at least half of it,
// so a search for a large block ends by looking at every group that has a run of half the length. A slab
// need not, since its block can take whole pages instead.
CUDA_ALLOCATOR_FN u32 find_run(Buddy buddy, u32 start, u32 length, u32 use) {
  u32 rank = ranks_reached(length) - 1;
#pragma unroll 1
  for (;; start = 0) {
    u32 found = buddy.first_fit(start, recomputed(length), rank),
        half = ranks_reached((recomputed(length) + 1) / 2) - 1;
    if (found != NO_PAGE || (start == 0 && (use == for_slab || rank == half))) return found;
    if (start == 0) rank = half;
  }
}

// The first page of `length` free pages, now claimed, or NO_PAGE. It tries the position at the cursor, and then those
// that searches find. When a search finds none, it `evicts` kept slabs: one for a page, and all for a run.
//
// It is one flat loop, with each step in it once. Nested calls would take a dozen more registers.
CUDA_ALLOCATOR_FN u32 find_pages(Region region, u32 use, u32 length, bool evicts) {
  if (length > region.pages) return NO_PAGE;
  auto buddy = [&] { return Buddy{region, end_for(recomputed(use), length)}; };
  u32 victim = NO_PAGE;     // a kept slab that the next pass evicts
  u32 at_cursor = NO_PAGE;  // the position that the cursor gave, or NO_PAGE until it is asked
  u32 position = NO_PAGE;   // the one to try, or NO_PAGE if the last search found none
  u32 searches = 0;         // so far; all but the first start at random
  u32 evicted = 0;          // how many evictions all threads had finished when the last search began
  u32 passes = evicts ? 0 : most_evicting_passes(region);
#pragma unroll 1
  while (searches < MOST_LOST_RUNS) {
    // 1. Evict the slab that the pass before has chosen.
    if (victim != NO_PAGE) {
      with_parked([&] { return evict(region, victim), 0; }, use, length, at_cursor, position, searches, passes,
                  evicted);
    }

    // 2. If a run at this position would leave a gap, start again from the kept slab there.
    bool is_new_position = victim == NO_PAGE && (at_cursor == NO_PAGE || position != NO_PAGE);
    if (is_new_position && length > 1 && passes++ < MOST_REWINDS) {
      victim = rewind_over_kept(region, position, length);
      if (victim != NO_PAGE) {
        at_cursor = NO_PAGE, searches = 0;
        continue;
      }
    }
    if (at_cursor == NO_PAGE) position = at_cursor = buddy().advance(length);
    bool may_evict = passes++ < most_evicting_passes(region);

    if (position == NO_PAGE) {
      // 3. With no position, choose any kept slab. If there is none, only another thread's eviction can help.
      if (may_evict && (length > 1 || victim == NO_PAGE)) {
        Pick pick = PageSet::kept(region).any(thread_seed());
        victim = pick.page;
        if (length > 1 && victim != NO_PAGE) searches = 0;  // so that the next one does not start at random
        if (pick.outcome != Pick::empty) continue;
      }
      if (!has_evicted_since(region, evicted)) break;
      // A victim that was in use is no lost run, and `passes` bounds those.
      if (victim != NO_PAGE && searches > 2) searches--;
    } else if (position + length <= region.pages) {
      // 4. With one, claim it, or choose the first kept slab that is in the way.
      u32 page = buddy().flip(position, length);
      victim = obstacle(region, page, page + length);
      if (victim < IN_USE && may_evict) continue;
      if (victim == NO_PAGE && FreeRuns{region}.claim(page, page + length)) {
        // The first search shows that nothing fits before its result.
        if (searches == 1 && position > at_cursor) fetch_max<relaxed>(buddy().cursor(), u64(position + length));
        if (position < at_cursor) buddy().pull_back(position + length);
        return buddy().flip(position, length);
      }
    }

    // 5. Search for the next position.
    u32 start = at_cursor + length > region.pages ? 0 : at_cursor;
    if (searches++) start = buddy().scattered_start(start, length, searches - 1);
    evicted = finished_evictions(region);
    position = with_parked([&] { return find_run(buddy(), start, length, use); }, at_cursor, searches, passes, evicted);
    victim = NO_PAGE;
  }
  buddy().pull_back(at_cursor);
  return NO_PAGE;
}

}  // namespace detail
}  // namespace cuda_allocator

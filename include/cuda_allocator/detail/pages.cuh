// Taking pages for a slab or a large block.
//
// An empty slab that is kept counts as a free page. It is evicted when nothing else would serve, and also
// when it is in the way of a run, so that an emptied heap packs runs as tightly as a new one.
#pragma once

#include "cuda_allocator/detail/more_pages.cuh"
#include "cuda_allocator/detail/slab.cuh"

namespace cuda_allocator {
namespace detail {

enum Use : u32 { for_large_block, for_slab };

// A slab of several pages comes from the bottom. Among the kept slabs at the top, a few such would slow every opening.
CUDA_ALLOCATOR_FN End end_for(u32 use, u32 length) { return use == for_slab && length == 1 ? top : bottom; }

// A search loses a run only to a thread that is claiming one, but two long runs can defeat each other.
constexpr u32 MOST_LOST_RUNS = 4096;

// An emptied heap needs only a few. Among live slabs they gain nothing, and one request should not pay for thousands.
constexpr u32 MOST_REWINDS = 16;

// Takes a page out of the kept set. If it is an empty slab it closes, and otherwise it will once it is.
// The caller is about to claim the page, so no other thread should be sent there.
CUDA_ALLOCATOR_FN void evict(Region region, u32 page) {
  constexpr u64 ONE_STARTED = 1, ONE_FINISHED = (1ull << 32) - ONE_STARTED;
  fetch_add<relaxed>(&region.control()->evictions.value, ONE_STARTED);
  release_fence();
  if (PageSet::kept(region).remove(page)) {
    if (State{fetch_add<release>(&region.page(page)->state, u64(1))}.is_slab()) make_ordinary(region, page);
    if (State after = leave(region, page, 1); is_unsettled(after, 1)) settle<Cursors::stay>(region, page, after, 1);
  }
  fetch_add<release>(&region.control()->evictions.value, ONE_FINISHED);
}

// What stands in the way of claiming [first, end): NO_PAGE if nothing does, the first kept slab if only those
// do in its group, and else IN_USE. A claim that fails hides pages from others meanwhile, so it looks first.
constexpr u32 IN_USE = NO_PAGE - 1;
CUDA_ALLOCATOR_FN u32 obstacle(Region region, u32 first, u32 end) {
#pragma unroll 1
  for (u32 page = first; page < end; page = next_group_start(page)) {
    u64 missing = run_bits(page, end) & ~load<relaxed>(FreeRuns{region}.word(page / 64));
    if (!missing) continue;
    bool all_kept = !(missing & ~load<relaxed>(PageSet::kept(region).word(0, page / 64)));
    return all_kept ? page / 64 * 64 + lowest(missing) : IN_USE;
  }
  return NO_PAGE;
}

// A run would leave a gap if kept slabs lay before it, which is at the cursor unless a search has `found` a position.
// This moves the cursor back to the first of them, and gives that one, which must be evicted so that the cursor does
// not return there for ever. It does nothing while other threads are at work, since they would be sent to places
// that are already taken: a burst of runs after one of small blocks then took a hundred times as long.
CUDA_ALLOCATOR_FN u32 rewind_over_kept(Region region, u32 found, u32 length) {
  u32 page = PageSet::kept(region).first().page;
  if (page >= region.pages) return NO_PAGE;
  Buddy buddy = {region, bottom};
  u64 cursor = load<relaxed>(buddy.cursor());
  if (page >= (found == NO_PAGE ? cursor : found)) return NO_PAGE;
  if (u32(load<relaxed>(&region.control()->evictions.value))) return NO_PAGE;
  // A kept slab among live ones leaves no gap, and going back to it would only mislead the others.
  if (page + length > region.pages || obstacle(region, page, page + length) == IN_USE) return NO_PAGE;
  u64 rewound = smaller<u64>(cursor, saturating_sub(page / GROUP_PAGES * GROUP_PAGES, length - 1));
  return replace<relaxed>(buddy.cursor(), cursor, rewound) ? page : NO_PAGE;
}

CUDA_ALLOCATOR_FN u32 finished_evictions(Region region) {
  return load<acquire>(&region.control()->evictions.value) >> 32;
}

// Whether an eviction has been under way since `before` were finished, so that a search may have missed its page.
CUDA_ALLOCATOR_FN bool has_evicted_since(Region region, u32 before) {
  acquire_deferred();
  u64 now = load<relaxed>(&region.control()->evictions.value);
  if (u32(now)) pause();
  return now != u64(before) << 32;
}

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

// Whether a search for a slab's pages might succeed.
CUDA_ALLOCATOR_OUTLINED u32 may_have_pages(Region region, u32 length) {
  if (region.grows && !cannot_grow_now(region)) return true;
  region = present(region);
  return !PageSet::kept(region).looks_empty() || u32(load<relaxed>(&region.control()->evictions.value)) ||
         Buddy{region, top}.may_have_run(ranks_reached(length) - 1);
}

// The first page of `length` free pages, now claimed, or NO_PAGE. It tries the place at the cursor, and then
// those that searches find. When a search finds none, it `evicts` kept slabs: one for a page, and all for a run.
//
// It is one flat loop, with each of those parts in it once. Nested calls would take a dozen more registers.
CUDA_ALLOCATOR_FN u32 find_pages(Region region, u32 use, u32 length, bool evicts) {
  if (length > region.pages) return NO_PAGE;
  auto buddy = [&] { return Buddy{region, end_for(recomputed(use), length)}; };
  u32 victim = NO_PAGE;
  u32 tried = NO_PAGE, position = NO_PAGE, lost = 0, evictions = 0;
  u32 passes = evicts ? 0 : region.pages + MOST_LOST_RUNS;
#pragma unroll 1
  while (lost < MOST_LOST_RUNS) {
    if (victim != NO_PAGE) {
      with_parked([&] { return evict(region, victim), 0; }, use, length, tried, position, lost, passes, evictions);
    }
    // This holds once for the cursor, and once for each place that a search finds.
    bool is_new_place = victim == NO_PAGE && (tried == NO_PAGE || position != NO_PAGE);
    if (is_new_place && length > 1 && passes++ < MOST_REWINDS) {
      victim = rewind_over_kept(region, position, length);
      if (victim != NO_PAGE) {
        tried = NO_PAGE, lost = 0;
        continue;
      }
    }
    if (tried == NO_PAGE) position = tried = buddy().advance(length);
    bool may_evict = passes++ < region.pages + MOST_LOST_RUNS;

    if (position == NO_PAGE) {
      if (may_evict && (length > 1 || victim == NO_PAGE)) {
        Pick pick = PageSet::kept(region).any(thread_seed());
        victim = pick.page;
        if (length > 1 && victim != NO_PAGE) lost = 0;  // so that the next search is not scattered
        if (pick.outcome != Pick::empty) continue;
      }
      if (!has_evicted_since(region, evictions)) break;
      // A victim that was in use is no lost run, and `passes` bounds those.
      if (victim != NO_PAGE && lost > 2) lost--;
    } else if (position + length <= region.pages) {
      u32 page = buddy().flip(position, length);
      victim = obstacle(region, page, page + length);
      if (victim < IN_USE && may_evict) continue;
      if (victim == NO_PAGE && FreeRuns{region}.claim(page, page + length)) {
        // The first search shows that nothing fits before its result.
        if (lost == 1 && position > tried) fetch_max<relaxed>(buddy().cursor(), u64(position + length));
        if (position < tried) buddy().pull_back(position + length);
        return buddy().flip(position, length);
      }
    }

    u32 start = tried + length > region.pages ? 0 : tried;
    if (lost++) start = buddy().scattered_start(start, length, lost - 1);
    evictions = finished_evictions(region);
    position = with_parked([&] { return find_run(buddy(), start, length, use); }, tried, lost, passes, evictions);
    victim = NO_PAGE;
  }
  buddy().pull_back(tried);
  return NO_PAGE;
}

// Whether the top cursor has run out among kept slabs, in a heap that can easily be larger. Its strides leave free pages
// behind there, and searching for those makes a repeated burst a third slower. Beyond 2 GiB, kept slabs are too few for that.
CUDA_ALLOCATOR_FN bool is_cramped(Region region) {
  constexpr u32 ROOMY_GROUPS = 512;
  return region.groups() < ROOMY_GROUPS && load<relaxed>(Buddy{region, top}.cursor()) >= region.pages &&
         load<relaxed>(PageSet::kept(region).word(PageSet::TOP, 0));
}

// What `take_pages` gives after a wait for the host. A loop within the function would nest too deep
// for the GPU's 16 convergence barriers, and every call site would spill some, which makes churn a twentieth slower.
constexpr u32 TRY_AGAIN = NO_PAGE - 1;

// `find_pages`, after which a heap that grows asks the host.
//
// While memory is plentiful it grows rather than evict a kept slab for another. Otherwise a few threads would settle in
// a heap that is just large enough, and open a slab for almost every call.
CUDA_ALLOCATOR_OUTLINED u32 take_pages(Region region, u32 use, u32 length) {
  enum { seen, wanted };
  Parked<2> parked;
  Extent extent = Extent::of(region);
  region = extent.applied_to(region);
  bool spares = end_for(use, length) == top && extent.has_plenty() && !is_host_overdue(region);
  parked[seen] = extent.published, parked[wanted] = length;
  u32 page = spares && is_cramped(region) ? NO_PAGE : find_pages(region, use, length, !spares);
  if (page != NO_PAGE || !parked[seen]) return page;
  length = parked[wanted];
  // A refusal takes the plenty away, which ends the wait as a grant does.
  return await_pages(region, {parked[seen]}, length - free_at_end(region, length - 1), length) ? TRY_AGAIN : NO_PAGE;
}

// Claims [first, end), for which it evicts the kept slabs there.
CUDA_ALLOCATOR_FN bool claim_place(Region region, u32 first, u32 end) {
  // Each eviction moves `clear` on, so a slab that is kept again does not hold this up.
#pragma unroll 1
  for (u32 clear = first, page; (page = obstacle(region, first, end)) != NO_PAGE;) {
    if (page == IN_USE || page < clear) return false;
    clear = page + 1;
    with_parked([&] { return evict(region, page), 0; }, first, end, clear);
  }
  return FreeRuns{region}.claim(first, end);
}

}  // namespace detail
}  // namespace cuda_allocator

// The life of a slab or a large block, which its state word governs.
//
//   A page keeps its kind while its count is above zero.
//   Whoever takes a count to zero closes the slab, or keeps it if it is young.
//   When no thread is in the heap: count < slots => the slab is in its class's `with_room` set.
#pragma once

#include "cuda_allocator/detail/buddy.cuh"
#include "cuda_allocator/detail/size_class.cuh"

namespace cuda_allocator {
namespace detail {

// At or below this count, a slab has drained enough to be worth a visit: a sixteenth of it is free. A thirty-second
// saved 1% of the pages of an aged heap, and cost up to a tenth more time.
CUDA_ALLOCATOR_FN u32 drained_count(u32 slots) { return slots - 1 - (slots - 1) / 16; }

// Makes claimed pages a slab with this state. Others get a slot of a full one only through a later `free`,
// whose release serves for the opener too.
CUDA_ALLOCATOR_FN void open_slab(Region region, u32 page, u32 pages, State state) {
#pragma unroll 1
  for (u32 distance = pages - 1; distance; distance--) {
    increase(region.state(page + distance), follower_state(distance));
  }
  if (state.count() < state.slots()) release_fence();
  fetch_add<fenced_and_deferred>(region.state(page).word, state.bits);
}

// Returns the pages of an empty slab, large block or page of chunks. False if a thread has entered since, which then
// has the same duty when it leaves.
template <Cursors cursors>
CUDA_ALLOCATOR_FN bool close(Region region, u32 page, State empty, u32 left) {
  if (!replace<acquire>(region.state(page), empty.bits, u64(0))) return false;
  u32 pages = empty.pages();
  u64 listed = 0;
  if (empty.is_slab()) {
    PageSet::with_room(region, empty.kind()).forget(page);
    if (left < empty.slots()) listed = PageSet::drained(region, empty.kind()).start_removal(page);
    pages = SizeClass::of_kind(empty.kind()).slab_pages();
    // Each stale listing would cost a search an eviction.
    if (pages > 1) PageSet::kept(region).forget(page, pages);
#pragma unroll 1
    for (u32 distance = pages - 1; distance; distance--) {
      increase(region.state(page + distance), -follower_state(distance));
    }
  }
  // The page leaves its class's sets before it can be opened again, but the summaries can wait.
  release_fence();
  bool was_last = listed == PageSet::bit(page);
  Buddy::free<cursors>(region, page, pages);
  if (was_last) PageSet::drained(region, empty.kind()).prune(0, page / 64);
  return true;
}

// Whether a count that fell by `left` to `count` went from above `mark` to at or below it.
CUDA_ALLOCATOR_FN bool fell_to(u32 mark, u32 count, u32 left) { return mark - count < left; }

CUDA_ALLOCATOR_FN bool is_abandoned(State state) {
  return state.count() == 0 && !(state.is_slab() && state.bits & State::IS_KEPT);
}

// Takes a page out of one of its class's sets, and puts it back if its count is at most `mark` by now.
// Either this sees the lower count, or the thread that lowers it acquires the removal and inserts afterwards.
CUDA_ALLOCATOR_FN void delist(PageSet set, u32 page, u32 kind, u32 mark) {
  if (!set.remove(page)) return;
  State now = {fetch_add<release>(set.region.state(page), u64(0))};
  if (now.kind() == kind && now.count() <= mark) set.insert(page);
}

// Whether a count that fell by `left` changed what the slab should be, or which sets it should be in.
CUDA_ALLOCATOR_FN bool is_unsettled(State after, u32 left) {
  u32 count = after.count(), slots = after.slots();
  return is_abandoned(after) || fell_to(slots - 1, count, left) || fell_to(drained_count(slots), count, left);
}

// The same after a free. In a rush of frees it is hard to clear IS_UNLISTED, so only some of them try.
CUDA_ALLOCATOR_FN bool is_unsettled_by_free(State after, u32 freed) {
  constexpr u32 TRY_EVERY = 64;
  bool tries = after.count() < TRY_EVERY || after.count() % TRY_EVERY < freed;
  return is_unsettled(after, freed) || (after.bits & State::IS_UNLISTED && tries);
}

// Puts a slab in the sets that it has come to belong in.
CUDA_ALLOCATOR_FN void list(Region region, u32 page, State after, u32 left) {
  u32 count = after.count(), slots = after.slots();
  if (fell_to(slots - 1, count, left)) PageSet::with_room(region, after.kind()).insert(page);
  // A young slab is left to the warps of its hint.
  if (after.bits & State::IS_YOUNG) return;
  if (after.bits & State::IS_UNLISTED) {
    // This thread is no longer counted, so the page may have become anything. If so, the next free tries again.
    // An empty slab is left as it is, since another thread may be about to close it.
    if (count) replace<relaxed>(region.state(page).word, after.bits, after.bits - State::IS_UNLISTED);
    left = slots;
  }
  if (!fell_to(drained_count(slots), count, left)) return;
  PageSet drained = PageSet::drained(region, after.kind());
  drained.insert(page);
  // It may have closed just before it was listed, and would then send the class's next requests on a search.
  if (!load<relaxed>(region.state(page))) delist(drained, page, after.kind(), drained_count(slots));
}

// The duty of whoever has left a page unsettled, whatever the page has become.
template <Cursors cursors>
CUDA_ALLOCATOR_FN void settle(Region region, u32 page, State after, u32 left) {
  if (after.kind() == UNUSED || after.kind() == FOLLOWER) return;
  Opaque<u64> state = region.state(page);
  bool is_young = after.is_slab() && after.bits & State::IS_YOUNG, is_kept = false;
  if (is_young) {
    is_kept = is_abandoned(after) && replace<deferred>(state, after.bits, after.bits | State::IS_KEPT);
  } else if (is_abandoned(after)) {
    if (close<cursors>(region, page, after, left)) return;
    left = after.slots();  // so that it is listed in both sets, which those who left earlier may not have done
  } else {
    // A slab whose blocks are all freed at once is often empty by now. Whoever emptied it closes or lists it.
    if (State{load<relaxed>(state)}.count() == 0) return;
  }
  if (!after.is_slab()) return;
  acquire_deferred();
  if (is_kept) PageSet::kept(region).insert(page, SizeClass::of_kind(after.kind()).slab_pages());
  list(region, page, after, left);
}

CUDA_ALLOCATOR_ONE_COPY void settle_page(Region region, u32 page, State after, u32 left) {
  settle<Cursors::follow>(region, page, after, left);
}

// Takes `amount`, which is a count or a reservation, off a page's state, and gives the result. The caller
// must then `settle` the page if it is unsettled. The result is not `opaque`.
CUDA_ALLOCATOR_FN State leave(Region region, u32 page, u64 amount) {
  return {fetch_add<deferred>(region.state(page).word, -amount) - amount};
}

// Makes a slab one that is listed as it drains, and closes when it is empty. The caller is counted in it.
CUDA_ALLOCATOR_FN void make_ordinary(Region region, u32 page) { clear_bits(region.state(page), State::SLAB_FLAGS); }

}  // namespace detail
}  // namespace cuda_allocator

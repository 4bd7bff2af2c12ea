// What a lane asks for, and how it looks for slots in the slabs that its class's sets list. The search is
// first among the drained slabs, and as a last resort among all that have room.
#pragma once

#include "cuda_allocator/detail/hints.cuh"
#include "cuda_allocator/detail/slots.cuh"

namespace cuda_allocator {
namespace detail {

// A lane's class, its row and how far it has come, in one register.
//
//    31      16 15      8 7      0
//   +----------+---------+--------+
//   |   row    |  flags  |  kind  |
//   +----------+---------+--------+
struct Request {
  enum Flag : u32 {
    HAS_WAITED = 1 << 8,    // it has waited for another lane to open a slab
    PICKS_ALONE = 1 << 9,   // its search has found room, so there may be a slab for every lane
    LAST_RESORT = 1 << 10,  // there are no pages for a new slab
  };

  u32 packed;

  static CUDA_ALLOCATOR_FN Request of(u32 kind, u32 row) { return {row << 16 | kind}; }

  CUDA_ALLOCATOR_FN u32 kind() const { return recomputed(packed) & 0xff; }
  CUDA_ALLOCATOR_FN u32 row() const { return recomputed(packed) >> 16; }
  CUDA_ALLOCATOR_FN bool has(Flag flag) const { return packed & flag; }
  CUDA_ALLOCATOR_FN void set(Flag flag) { packed |= flag; }
  CUDA_ALLOCATOR_FN SizeClass size() const { return SizeClass::of_kind(kind()); }
  CUDA_ALLOCATOR_FN u32* hint(Region region) const { return region.hint(row(), kind()); }
  CUDA_ALLOCATOR_FN u32* opening(Region region) const { return &region.control()->opening[kind() - 1]; }

  CUDA_ALLOCATOR_FN PageSet searched_set(Region region) const {
    return has(LAST_RESORT) ? PageSet::with_room(region, kind()) : PageSet::drained(region, kind());
  }
};

// After so many fruitless rounds among the drained slabs, a lane had better open a new one. Twice as many
// saved 3% of the pages of an aged heap, and cost a third more time.
constexpr u32 MOST_PICKS = 4;

// In the last resort, a lane loses a round only to another that gets a slot, or to a stale listing, which it
// removes. It gives up after as many rounds as the largest heap has pages.
constexpr u32 MOST_ROUNDS = State::MOST_PAGES;

// A slab that is found with one in so many of its slots left becomes the row's hint.
constexpr u32 WORTH_SHARING = 8;

// What `pick_slab` gives when the search is over.
constexpr u32 SEARCH_EXHAUSTED = NO_PAGE - 1;

// A slab to try after so many fruitless `rounds`, or NO_PAGE if this round has none, or SEARCH_EXHAUSTED.
CUDA_ALLOCATOR_OUTLINED u32 pick_slab(Region region, Request request, u32 rounds) {
  bool is_last_resort = request.has(Request::LAST_RESORT);
  if (rounds >= (is_last_resort ? MOST_ROUNDS : MOST_PICKS)) return SEARCH_EXHAUSTED;
  // Another lane may have taken the last pages for a slab that it has not listed yet. The counter is read before
  // the set, so that no slab can pass unseen from the one to the other.
  bool more_to_come = is_last_resort && rounds < PATIENCE && load<acquire>(request.opening(region));
  Pick pick = request.searched_set(region).any(thread_seed());
  return pick.outcome == Pick::empty && !more_to_come ? SEARCH_EXHAUSTED : pick.page;
}

// Reserves `wanted` slots in a slab that was picked. `hint` is the request's, as last read.
CUDA_ALLOCATOR_FN Grant visit_slab(Region region, Request request, u32 hint, u32 page, u32 wanted) {
  State before = reserve(region, page, wanted);
  Grant grant = Grant::of(before, request.kind(), wanted);
  u32 room = grant.granted() ? saturating_sub(before.slots(), before.count() + wanted) : 0;
  if (grant.granted() && hint != OPENING_SLAB) {
    // If this slab is not worth sharing, the row is at least spared further visits to the one that failed.
    u32 better = hint >= FIRST_SLAB ? VACANT : hint;
    if (room >= larger(before.slots() / WORTH_SHARING, 2u)) better = FIRST_SLAB + page;
    if (better != hint) replace<relaxed>(request.hint(region), hint, better);
  }
  if (!room) {
    u32 slots = request.size().slab_slots();
    u32 mark = request.has(Request::LAST_RESORT) ? slots - 1 : drained_count(slots);
    delist(request.searched_set(region), page, request.kind(), mark);
  }
  return grant;
}

}  // namespace detail
}  // namespace cuda_allocator

// Getting a reservation for every lane of a warp. The lanes go through these steps together, and each takes
// part until it has one.
//
//   Step          Tries                             A lane passes it over if
//   follow_hint   the slab that the hint names      the hint names none
//   search        drained slabs of the class        there are none, or another lane is opening a slab
//   open_slabs    new pages                         another lane is opening a slab
//   await_hint    to outwait that other lane, and   there were no pages; it then starts again with a search of
//                 then starts again                 all slabs with room, after which it gives up
//
// In each step, lanes that ask for the same are peers, and their leader makes one atomic for them all.
#pragma once

#include "cuda_allocator/detail/pages.cuh"
#include "cuda_allocator/detail/search.cuh"

namespace cuda_allocator {
namespace detail {

// One lane's view of the steps.
struct Reserving {
  Region region;
  u32 lanes;       // all that go through the steps together
  u32 same_class;  // those that still want this lane's class of this heap; none once this lane is done
  Request request;
  u32 hint;        // as last read
  u32 waits = 0;   // looks at a hint; after PATIENCE of them the lane opens a slab of its own
  u32 rounds = 0;  // of the search, since it last found room
  Reservation own = {};

  // Every lane of `lanes` calls this together. Afterwards `own` is granted, unless the heap has no slot.
  CUDA_ALLOCATOR_FN void run() {
    // The first try is outside the loop, in which ptxas lets the warp's other lanes go on alone.
    follow_hint();
#pragma unroll 1
    for (; regroup(false) && search(); follow_hint()) {
      open_slabs();
      if (!regroup(false)) return;
      if (ballot(lanes, own.page == NO_PAGE) & same_class) {
        request.set(Request::LAST_RESORT);
        hint = DRY;
      } else if (is_active()) {
        await_hint();
      }
    }
  }

 private:
  // What `open_slabs` leaves in `own.page` when another lane is opening the slab. The lanes then start again.
  static constexpr u32 HINT_IS_TAKEN = TRY_AGAIN;

  CUDA_ALLOCATOR_FN bool is_active() const { return same_class; }
  CUDA_ALLOCATOR_FN bool leads() const { return is_active() && rank_in(own.peers) == 0; }
  CUDA_ALLOCATOR_FN u32 wanted() const { return count_ones(recomputed(own.peers)); }
  CUDA_ALLOCATOR_FN bool is_patient() const { return waits < PATIENCE; }
  CUDA_ALLOCATOR_FN bool awaits_opener() const { return hint == OPENING_SLAB && is_patient(); }

  template <class Call>
  CUDA_ALLOCATOR_FN u32 parked(Call call) {
    return with_parked(call, lanes, same_class, request.packed, hint, waits, rounds, own.page, own.grant.packed,
                       region.grows, own.peers);
  }

  // Lets out the lanes that have a slot or give up. False if none is left.
  CUDA_ALLOCATOR_FN bool regroup(bool gives_up) {
    if (own.is_granted() || gives_up) same_class = 0;
    u32 active = ballot(lanes, is_active());
    same_class &= active;
    return active;
  }

  CUDA_ALLOCATOR_FN void follow_hint() {
    if (is_active()) own = {hinted_page(hint), {0}, same_class};
    if (leads() && own.page != NO_PAGE) {
      State before = reserve(region, own.page, wanted());
      own.grant = Grant::of(before, request.kind(), wanted());
      if (before.count() + wanted() >= before.slots() && before.kind() == request.kind()) {
        // The slab is full now. Left among the drained ones, it would use up the picks of later searches.
        if (before.bits & State::SLAB_FLAGS) make_ordinary(region, own.page);
        else if (own.grant.granted()) PageSet::drained(region, request.kind()).forget(own.page);
        // Peers that go short replace the hint themselves.
        if (own.grant.granted() == wanted()) replace<relaxed>(request.hint(region), hint, VACANT);
      }
    }
    own.copy_leaders(lanes);
  }

  // It first takes back what the step before reserved in vain. False if no lane is left.
  CUDA_ALLOCATOR_FN bool search() {
    bool searches = is_active() && !awaits_opener() &&
                    (request.has(Request::LAST_RESORT) || !PageSet::drained(region, request.kind()).looks_empty());
#pragma unroll 1
    for (rounds = 0;;) {
      if (is_active() && own.excess()) give_back();
      u32 searchers = ballot(lanes, searches && is_active());
      if (!searchers) return true;
      searches = search_round(searchers);
      if (!regroup(!searches && request.has(Request::LAST_RESORT))) return false;
    }
  }

  CUDA_ALLOCATOR_FN void give_back() {
    State after = leave(region, own.page, State::reservation(own.excess()));
    if (!is_unsettled(after, own.excess())) return;
    parked([&] { return settle_out_of_line(region, own.page, after, own.excess()), 0; });
  }

  // Each of the `searchers` tries a slab. Until one of them has found room, only the first lane of a class picks,
  // for all: a set with few members would not stand a rush of every lane. False if this lane's search is over.
  CUDA_ALLOCATOR_FN bool search_round(u32 searchers) {
    bool searches = searchers >> lane() & 1;
    u32 picker = searches && !request.has(Request::PICKS_ALONE) ? lowest(same_class & searchers) : lane();
    u32 page = shuffle(lanes, searches && picker == lane() ? pick_slab(region, request, rounds) : NO_PAGE, picker);
    u32 peers = match(lanes, page) & same_class;
    if (is_active()) own = page < SEARCH_EXHAUSTED ? Reservation{page, {0}, peers} : Reservation::none();
    if (leads() && page < SEARCH_EXHAUSTED) own.grant = visit_slab(region, request, hint, page, wanted());
    own.grant.packed = shuffle(lanes, own.grant.packed, lowest(own.peers));
    rounds = own.grant.granted() ? 0 : rounds + 1;
    if (own.grant.granted()) request.set(Request::PICKS_ALONE);
    return searches && page != SEARCH_EXHAUSTED;
  }

  // No more lanes are peers here than a slab holds.
  CUDA_ALLOCATOR_FN void open_slabs() {
    u32 peers = same_class;
    if (ballot(lanes, count_ones(peers) * request.size().units > PAGE_UNITS)) {
      peers &= match(lanes, quotient(rank_in(peers), request.size().slab_slots()));
    }
    if (is_active()) own = {awaits_opener() ? HINT_IS_TAKEN : NO_PAGE, {0}, peers};
    if (leads() && own.page == NO_PAGE) open_for_peers();
    own.copy_leaders(lanes);
  }

  // The lane holds the hint only within this call, in which it waits for no other hint.
  CUDA_ALLOCATOR_FN void open_for_peers() {
    // Lanes that will fail should not queue at the hint to learn it.
    if (hint == DRY && !parked([&] { return may_have_pages(region, request.size().slab_pages()); })) return;
    // Peers that fill a slab have no use for the hint.
    bool for_hint = wanted() < request.size().slab_slots() && is_patient();
    if (for_hint) {
      own.page = HINT_IS_TAKEN;
      if (!replace<relaxed>(request.hint(region), hint, OPENING_SLAB)) return;
      increase(request.opening(region), 1);
    }
    own.page = request.size().slab_pages() == 1 ? Buddy::claim_near_top_cursor(region) : NO_PAGE;
    if (own.page == NO_PAGE)
      own.page = parked([&] { return take_pages(region, for_slab, request.size().slab_pages()); });
    if (own.page < TRY_AGAIN) {
      SizeClass size = request.size();
      u64 flag = !for_hint ? 0 : keeps_its_slab(region, size, request.row()) ? State::IS_YOUNG : State::IS_UNLISTED;
      State empty = {State::shape(request.kind(), size.slab_slots()) | flag};
      own.grant = Grant::of(empty, request.kind(), wanted());
      open_slab(region, own.page, size.slab_pages(), {empty.bits + State::reservation(wanted())});
    }
    if (for_hint) exchange<relaxed>(request.hint(region), own.page < TRY_AGAIN ? FIRST_SLAB + own.page : DRY);
    if (own.grant.granted() < own.grant.slab_slots()) {
      acquire_deferred();
      PageSet::with_room(region, request.kind()).insert(own.page);
    }
    if (for_hint) fetch_add<release>(request.opening(region), -1u);
  }

  CUDA_ALLOCATOR_FN void await_hint() {
    // Having to wait a second time shows that the row has too many warps.
    u32 row = request.row();
    if (request.has(Request::HAS_WAITED))
      row = spread_row(region, request.size(), count_ones(same_class), count_ones(lanes));
    request = Request::of(request.kind(), row);
    u32* word = request.hint(region);
#pragma unroll 1
    for (;; pause()) {
      hint = load<relaxed>(word);
      // A slow host would otherwise have every warp open a slab for each of its classes.
      if (++waits == PATIENCE && is_growing(region)) waits = 0;
      if (!awaits_opener()) break;
    }
    // A wait for pages says nothing about the row.
    if (hint != DRY) request.set(Request::HAS_WAITED);
  }
};

}  // namespace detail
}  // namespace cuda_allocator

// Getting a reservation for every lane of a warp. The lanes go through these steps together, and each takes
// part until it has one.
//
//   Step          Tries                             A lane passes it over if
//   follow_hint   the slab that the hint names      the hint names none
//   search        drained slabs of the class        there are none, or another lane is opening a slab
//   opening       new pages                         another lane is opening a slab
//   await_hint    to outwait that other lane, and   there were no pages; it then starts again with a search of
//                 then starts again                 all slabs with room, after which it gives up
//
// In each step, lanes that ask for the same are peers, and their leader makes one atomic for them all. The steps lie
// in three leaves, which `reserve_slot` calls. An opening is split between two, since it may need `take_pages`.
#pragma once

#include "cuda_allocator/detail/pages.cuh"
#include "cuda_allocator/detail/search.cuh"

namespace cuda_allocator {
namespace detail {

// How far a lane has come.
struct Progress {
  u32 lanes;       // all that go through the steps together
  u32 same_class;  // those that still want this lane's class of this heap; none once this lane is done
  Request request;
  u32 hint;   // as last read
  u32 waits;  // looks at a hint; after PATIENCE of them the lane opens a slab of its own
  Reservation own;

  // It is the same in all the `lanes`. `own` is then granted, unless the heap has no slot.
  CUDA_ALLOCATOR_FN bool is_done() const { return request.has(Request::ALL_DONE); }
  CUDA_ALLOCATOR_FN bool needs_pages() const { return request.has(Request::IS_OPENER) && own.page == NO_PAGE; }

  template <class Call>
  CUDA_ALLOCATOR_FN u32 parked(Call call) {
    return with_parked(call, lanes, same_class, request.packed, hint, waits, own.page, own.grant.packed, own.peers);
  }
};

// The steps. Every lane of `lanes` makes each of the public calls together.
struct Reserving : Progress {
  Region region;

  CUDA_ALLOCATOR_FN void begin(SizeClass size) {
    lanes = active_lanes();
    same_class = match(lanes, size.units) & match_address(lanes, u64(region.base));
    request = Request::of(size.kind(), row_for(region, size, count_ones(same_class)));
    hint = size.fills_whole_slabs(count_ones(same_class)) ? VACANT : load<relaxed>(request.hint(region).word);
    follow_hint(true);
  }

  CUDA_ALLOCATOR_FN void search_or_begin_opening() {
    if (search()) begin_opening();
  }

  CUDA_ALLOCATOR_FN void finish_opening_or_retry() {
    if (request.has(Request::IS_OPENER)) finish_opening();
    own.copy_leaders(lanes);
    if (!regroup(false)) return;
    if (ballot(lanes, own.page == NO_PAGE) & same_class) {
      request.set(Request::LAST_RESORT);
      hint = DRY;
    } else if (is_active()) {
      await_hint();
    }
    follow_hint(is_active());
  }

 private:
  // What an opening leaves in `own.page` when another lane is opening the slab. The lanes then start again.
  static constexpr u32 HINT_IS_TAKEN = TRY_AGAIN;
  // A pause would part the warp, and the opener is seldom in the same one.
  static constexpr u32 LOOKS_WITHOUT_PAUSE = PATIENCE / 32;

  CUDA_ALLOCATOR_FN bool is_active() const { return same_class; }
  CUDA_ALLOCATOR_FN bool leads() const { return is_active() && rank_in(own.peers) == 0; }
  CUDA_ALLOCATOR_FN u32 wanted() const { return count_ones(recomputed(own.peers)); }
  CUDA_ALLOCATOR_FN bool is_patient() const { return waits < PATIENCE; }
  CUDA_ALLOCATOR_FN bool awaits_opener() const { return hint == OPENING_SLAB && is_patient(); }

  // Peers that fill a slab have no use for the hint.
  CUDA_ALLOCATOR_FN bool opens_for_hint() const { return wanted() < request.size().slab_slots() && is_patient(); }

  // Lets out the lanes that have a slot or give up. False if none is left.
  CUDA_ALLOCATOR_FN bool regroup(bool gives_up) {
    if (own.is_granted() || gives_up) same_class = 0;
    u32 active = ballot(lanes, is_active());
    same_class &= active;
    if (!active) request.set(Request::ALL_DONE);
    return active;
  }

  CUDA_ALLOCATOR_FN void follow_hint(bool takes_part) {
    if (takes_part) own = {hinted_page(hint), {0}, same_class};
    if (takes_part && rank_in(own.peers) == 0 && own.page != NO_PAGE) {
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
    regroup(false);
  }

  // It first takes back what the step before reserved in vain. False if no lane is left.
  CUDA_ALLOCATOR_FN bool search() {
    bool searches = is_active() && !awaits_opener() &&
                    (request.has(Request::LAST_RESORT) || !PageSet::drained(region, request.kind()).looks_empty());
#pragma unroll 1
    for (u32 rounds = 0;;) {
      if (is_active() && own.excess()) give_back();
      u32 searchers = ballot(lanes, searches && is_active());
      if (!searchers) return true;
      searches = search_round(searchers, rounds);
      if (!regroup(!searches && request.has(Request::LAST_RESORT))) return false;
    }
  }

  CUDA_ALLOCATOR_FN void give_back() {
    State after = leave(region, own.page, State::reservation(own.excess()));
    if (!is_unsettled(after, own.excess())) return;
    parked([&] { return settle(region, own.page, after, own.excess()); });
  }

  // Each of the `searchers` tries a slab. Until one of them has found room, only the first lane of a class picks,
  // for all: a set with few members would not stand a rush of every lane. False if this lane's search is over.
  CUDA_ALLOCATOR_FN bool search_round(u32 searchers, u32& rounds) {
    bool searches = searchers >> lane() & 1;
    u32 picker = searches && !request.has(Request::PICKS_ALONE) ? lowest(same_class & searchers) : lane();
    auto pick = [&] { return pick_slab(region, request, rounds); };
    u32 page = shuffle(lanes, searches && picker == lane() ? parked(pick) : NO_PAGE, picker);
    u32 peers = match(lanes, page) & same_class;
    if (is_active()) own = page < SEARCH_EXHAUSTED ? Reservation{page, {0}, peers} : Reservation::none();
    if (leads() && page < SEARCH_EXHAUSTED) own.grant = visit_slab(region, request, hint, page, wanted());
    own.grant.packed = shuffle(lanes, own.grant.packed, lowest(own.peers));
    rounds = own.grant.granted() ? 0 : rounds + 1;
    if (own.grant.granted()) request.set(Request::PICKS_ALONE);
    return searches && page != SEARCH_EXHAUSTED;
  }

  // No more lanes are peers here than a slab holds.
  CUDA_ALLOCATOR_FN void begin_opening() {
    u32 peers = same_class;
    if (ballot(lanes, count_ones(peers) * request.size().units > PAGE_UNITS)) {
      peers &= match(lanes, quotient(rank_in(peers), request.size().slab_slots()));
    }
    if (is_active()) own = {awaits_opener() ? HINT_IS_TAKEN : NO_PAGE, {0}, peers};
    if (leads() && own.page == NO_PAGE) begin_opening_for_peers();
  }

  // The lane holds the hint from here to `finish_opening`, and waits for no other hint meanwhile.
  CUDA_ALLOCATOR_FN void begin_opening_for_peers() {
    // Lanes that will fail should not queue at the hint to learn it.
    if (hint == DRY && !may_have_pages(region, request.size().slab_pages())) return;
    if (opens_for_hint()) {
      own.page = HINT_IS_TAKEN;
      if (!replace<relaxed>(request.hint(region), hint, OPENING_SLAB)) return;
      increase(request.opening(region), 1);
    }
    own.page = request.size().slab_pages() == 1 ? Buddy::claim_near_top_cursor(region) : NO_PAGE;
    request.set(Request::IS_OPENER);
  }

  CUDA_ALLOCATOR_FN void finish_opening() {
    bool for_hint = opens_for_hint();
    request.clear(Request::IS_OPENER);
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
    Opaque<u32> word = request.hint(region);
#pragma unroll 1
    do {
      if (waits > LOOKS_WITHOUT_PAUSE) pause(), region.yield();
      hint = load<relaxed>(word);
      // A slow host would otherwise have every warp open a slab for each of its classes.
      if (++waits == PATIENCE && is_growing(region)) waits = 0;
    } while (awaits_opener());
    // A wait for pages says nothing about the row.
    if (hint != DRY) request.set(Request::HAS_WAITED);
  }
};

CUDA_ALLOCATOR_FN Progress begin_reserving(Region region, SizeClass size) {
  Reserving reserving = {{}, region};
  return reserving.begin(size), reserving;
}

CUDA_ALLOCATOR_FN Progress search_or_begin_opening(Region region, Progress progress) {
  Reserving reserving = {progress, region};
  return reserving.search_or_begin_opening(), reserving;
}

CUDA_ALLOCATOR_FN Progress finish_opening_or_retry(Region region, Progress progress) {
  Reserving reserving = {progress, region};
  return reserving.finish_opening_or_retry(), reserving;
}

CUDA_ALLOCATOR_LEAF(Progress, begin_reserving, (Region region, SizeClass size), (region, size))
CUDA_ALLOCATOR_LEAF(Progress, search_or_begin_opening, (Region region, Progress progress), (region, progress))
CUDA_ALLOCATOR_LEAF(Progress, finish_opening_or_retry, (Region region, Progress progress), (region, progress))

// A slab of several pages comes from the bottom. Among the kept slabs at the top, a few such would slow every opening.
CUDA_ALLOCATOR_FN u32 take_slab_pages(Region region, SizeClass size) {
  return take_pages_out_of_line(region, size.slab_pages() == 1 ? top : bottom, size.slab_pages());
}

CUDA_ALLOCATOR_FN Progress reserve_slot(Region region, SizeClass size) {
  Progress progress = begin_reserving_out_of_line(region, size);
#pragma unroll 1
  while (!progress.is_done()) {
    progress = search_or_begin_opening_out_of_line(region, progress);
    if (progress.is_done()) break;
    if (progress.needs_pages()) {
      progress.own.page = progress.parked([&] { return take_slab_pages(region, progress.request.size()); });
    }
    progress = finish_opening_or_retry_out_of_line(region, progress);
  }
  return progress;
}

}  // namespace detail
}  // namespace cuda_allocator

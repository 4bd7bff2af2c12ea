// Which slab a group of lanes reserves in. Each row of warps remembers one open slab for each class.
//
// An entry is only advice. The slab is shared with anyone who finds it in a set, and it closes when it
// is empty, as any other does. So a heap holds nothing back, and an emptied heap is like a new one.
#pragma once

#include "cuda_allocator/slab.cuh"

namespace cuda_allocator {
namespace detail {

// An entry is one of these, or FIRST_SLAB plus a page.
constexpr u32 VACANT = 0;
constexpr u32 REFILLING = 1;  // one thread is finding a slab; the rest wait rather than open one each
constexpr u32 DRY = 2;        // the last search found no pages
constexpr u32 FIRST_SLAB = 3;

// How often a thread looks at another's unfinished work before it goes on alone.
#if !defined(CUDA_ALLOCATOR_PATIENCE)
#define CUDA_ALLOCATOR_PATIENCE 4096
#endif
constexpr u32 PATIENCE = CUDA_ALLOCATOR_PATIENCE;

// Lanes in these numbers suggest that other warps want the same class.
constexpr u32 CROWD = 8;

// A grant without slots has this for its page if the lanes should ask again, and else NO_PAGE.
constexpr u32 ASK_AGAIN = 0;
constexpr u32 NO_ROW = ~0u;

// Where a group looks for a slab, in this order.
enum Step : u32 {
  open_entry,
  any_free_page,  // only for a DRY entry: lanes that will fail should not queue to learn it
  take_entry,
  reopen,  // a slab with plenty of room
  new_slab = reopen + TUNE_REOPEN,
  scavenge,  // any slab with a free slot; later steps count its waits
};

// What a group of lanes asks for. It stays in one register through every path of the search.
struct Request {
  u32 packed;

  static CUDA_ALLOCATOR_FN Request of(SizeClass size, u32 wanted) { return {size.kind() << 8 | wanted}; }
  CUDA_ALLOCATOR_FN u32 kind() const { return packed >> 8; }
  CUDA_ALLOCATOR_FN u32 wanted() const { return packed & 0xff; }
  CUDA_ALLOCATOR_FN void make_opaque() { packed = opaque(packed); }
};

// 2^shift warps share the row that `lanes` lanes use. A crowd gets a row that about fills one slab at a
// time, and slabs of many pages get few rows.
CUDA_ALLOCATOR_FN u32 row_shift_for(Region region, SizeClass size, u32 lanes) {
  u32 wider = size.units > ONE_PAGE_SLAB_UNITS ? 3 : 0, shift = region.row_shift;
  if (lanes >= CROWD) shift = smaller(shift, highest(PAGE_UNITS) - smaller(highest(lanes * size.units - 1) + 1 + TUNE_WAYS, highest(PAGE_UNITS)));
  return shift + wider;
}

CUDA_ALLOCATOR_FN u32 entry_for(Grant grant) { return grant.leaves_room() ? FIRST_SLAB + grant.page : VACANT; }

// Opens a slab on free pages, and puts it in the entry, which this thread holds.
CUDA_ALLOCATOR_FN Grant open_new_slab(Region region, Request request, u32 row) {
  if (row != NO_ROW) fetch_add<relaxed>(&region.control()->opening[request.kind() - 1], 1u);
  u32 page = Buddy{region, top}.allocate(SizeClass::of_kind(request.kind()).slab_pages());
  request.make_opaque();
  Grant grant = Grant::none(NO_PAGE);
  if (page != NO_PAGE) {
    SizeClass size = SizeClass::of_kind(request.kind());
    open_slab(region, page, size, request.wanted());
    grant = Grant::of(page, size.slab_slots(), size.slab_slots(), request.wanted(), 0);
  }
  if (row != NO_ROW) exchange<relaxed>(region.open(row, request.kind()), grant.slots() ? entry_for(grant) : DRY);
  if (grant.leaves_room()) PageSet::with_room(region, request.kind()).insert<release>(page);
  if (row != NO_ROW) fetch_add<release>(&region.control()->opening[request.kind() - 1], ~0u);
  return grant;
}

// Goes on from a first attempt, `grant`, that did not serve the whole group. `seen` was in the entry.
// It is one flat loop, with each part of the protocol in it once: nested, it takes twice the registers.
CUDA_ALLOCATOR_COLD Grant refill(Region region, Request request, u32 row, u32 seen, Grant grant) {
  u32 step = seen == DRY ? any_free_page : open_entry;
#pragma unroll 1
  for (;;) {
    request.make_opaque();
    row = opaque(row);
    if (row != NO_ROW && (seen == DRY ? grant.leaves_room() : grant.slots())) {
      replace<relaxed>(region.open(row, request.kind()), seen, entry_for(grant));
    }
    if (grant.page != NO_PAGE && grant.slots() < request.wanted()) {
      leave<relaxed>(region, grant.page, State::reservation(request.wanted() - grant.slots()));
      request.make_opaque();
    }
    if (grant.slots()) return grant;
    if (grant.page != NO_PAGE && step >= scavenge) delist(region, grant.page, request.kind());
    grant = Grant::none(NO_PAGE);

    if (step <= take_entry && step != any_free_page) {
      if (row != NO_ROW && !replace<relaxed>(region.open(row, request.kind()), seen, REFILLING)) {
        return Grant::none(ASK_AGAIN);
      }
      seen = REFILLING;
      step = row == NO_ROW ? new_slab : reopen;
    }
    if (step == new_slab) {
      grant = open_new_slab(region, request, row);
      if (grant.slots()) return grant;
      seen = DRY;
      step = scavenge;
      continue;
    }

    bool more_to_come = step >= scavenge && load<acquire>(&region.control()->opening[request.kind() - 1]);
    PageSet set = step == any_free_page ? PageSet::free_pages(region)
                  : step < new_slab     ? PageSet::with_plenty(region, request.kind())
                                        : PageSet::with_room(region, request.kind());
    u32 page = set.any(thread_seed(step));
    if (step == any_free_page) {
      if (page != STALE) step = page == NO_PAGE ? scavenge : take_entry;
      continue;
    }
    if (step < new_slab) {
      step = page == NO_PAGE ? new_slab : step + 1;
      if (page >= STALE || !set.remove<relaxed>(page)) continue;
    } else if (page == NO_PAGE) {
      if (!more_to_come || step >= scavenge + PATIENCE) return grant;
      step++;
      pause();
      continue;
    } else {
      if (page == STALE) continue;
    }
    grant = reserve(region, page, request.kind(), request.wanted());
  }
}

// One attempt to reserve slots. A group that fills a whole slab needs no entry.
CUDA_ALLOCATOR_FN Grant reserve_slots(Region region, Request request, bool whole_slab, u32& row_shift) {
  u32 row = NO_ROW, seen = VACANT, waits = 0;
  if (!whole_slab) {
    row = warp_position() >> row_shift;
    if (row >= region.groups) row = modulo(row, region.groups);
#pragma unroll 1
    while ((seen = load<relaxed>(region.open(row, request.kind()))) == REFILLING) {
#if TUNE_NEIGHBOUR
      u32 other = row ^ (1 + waits % 2 * (TUNE_NEIGHBOUR - 1));
      if (other < region.groups && (seen = load<relaxed>(region.open(other, request.kind()))) >= FIRST_SLAB) {
        row = other;
        break;
      }
#endif
      if (++waits == PATIENCE) {
        row = NO_ROW;
        seen = VACANT;
        break;
      }
      pause();
    }
  }
  Grant grant = Grant::none(NO_PAGE);
  if (seen >= FIRST_SLAB) {
    grant = reserve(region, seen - FIRST_SLAB, request.kind(), request.wanted());
    if (grant.leaves_room()) return grant;
    // The slab that it waited for is gone already, so this row has too many warps.
    if (!grant.slots() && waits) row_shift = saturating_sub(row_shift, 1);
  }
  return refill(region, request, row, seen, grant);
}

}  // namespace detail
}  // namespace cuda_allocator

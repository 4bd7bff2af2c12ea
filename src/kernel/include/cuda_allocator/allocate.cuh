// Allocation for a warp. Lanes that want one class form a group whose first lane reserves for all of
// them, and the groups of different classes work side by side.
#pragma once

#include "cuda_allocator/large.cuh"
#include "cuda_allocator/open_slabs.cuh"

namespace cuda_allocator {
namespace detail {

// Every lane in `lanes` calls this together.
CUDA_ALLOCATOR_FN void* allocate_slots(Region region, u32 lanes, SizeClass size) {
  u32 peers = match(lanes, size.units), row_shift = row_shift_for(region, size, count_ones(peers));
  Grant grant;
  u32 slot, seen;
#pragma unroll 1
  for (u32 waiting = lanes;; peers = match(waiting, size.units)) {
    size.units = opaque(size.units);
    bool whole_slab = false;
    if (ballot(waiting, (count_ones(peers) + 1) * size.units > PAGE_UNITS)) {
      // No group is larger than a slab.
      peers = match(waiting, size.units * 32 + quotient(count_ones(peers & lanes_below()), size.slab_slots()));
      whole_slab = count_ones(peers) == size.slab_slots();
    }
    grant = {};
    if (!(peers & lanes_below())) grant = reserve_slots(region, Request::of(size, count_ones(peers)), whole_slab, row_shift);
    peers = opaque(peers);
    grant = {shuffle(waiting, grant.page, lowest(peers)), shuffle(waiting, grant.packed, lowest(peers))};

    // The ticket says which slots are likely to be free. One lane tries for all that share a word.
    u32 rank = count_ones(peers & lanes_below());
    bool served = rank < grant.slots();
    slot = served ? modulo(grant.ticket() + rank, grant.slab_slots()) : 0;
    bool tries = served && (rank == 0 || slot % WORD_SLOTS == 0);
    seen = 0;
    if (tries) {
      u32 wanted = low_bits<u32>(smaller(grant.slots() - rank, grant.slab_slots() - slot)) << slot % WORD_SLOTS;
      seen = fetch_or<deferred>(&region.page(grant.page)->taken[slot / WORD_SLOTS], wanted);
    }
    u32 triers = ballot(waiting, tries || rank == 0) & peers & (lanes_below() << 1 | 1);
    seen = shuffle(waiting, seen, highest(triers));

    bool done = served || grant.page == NO_PAGE;
    waiting = ballot(waiting, !done);
    if (done) break;
  }
  converge(lanes);
  if (grant.page != NO_PAGE && seen >> slot % WORD_SLOTS & 1) {
    slot = claim_slot(region.page(grant.page), grant.slab_slots(), slot, seen);
  }
  acquire_deferred();
  converge(lanes);
  return grant.page == NO_PAGE ? nullptr : region.address(grant.page, slot * size.units);
}

// A block of at least `bytes`, or null. It is aligned to every power of two, up to a page, that
// divides `bytes`.
CUDA_ALLOCATOR_FN void* allocate(Region region, size_t bytes) {
  SizeClass size;
  u32 pages = 0;
  if (bytes <= ONE_PAGE_SLAB_UNITS * UNIT_BYTES) {
    size = SizeClass::of_bytes(bytes, region.precision);
  } else {
    size = SizeClass::of_bytes(smaller<size_t>(bytes, LARGEST_CLASS_BYTES), region.precision);
    pages = opaque(pages_for(region, bytes));
  }
  void* block = nullptr;
  if (!size.is_whole_pages()) block = allocate_slots(region, lanes_sharing(region.base), size);
  // Where a slab of many pages does not fit, the block alone still may.
  if (!block && pages) block = allocate_large(region, pages, 1);
  return block;
}

// Adds the calling lanes to a counter.
CUDA_ALLOCATOR_FN void tally(Counter& counter) {
  u32 lanes = lanes_sharing(&counter);
  if (lane() == lowest(lanes)) fetch_add<relaxed>(&counter.value, u64(count_ones(lanes)));
}

}  // namespace detail
}  // namespace cuda_allocator

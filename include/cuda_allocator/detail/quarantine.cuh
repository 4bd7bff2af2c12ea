// How freed blocks wait in the checked mode, so that a late write hits poison and not another block.
//
// The quarantine has no list, which a stray write could break. Its clock counts the bytes that are freed, and a hand
// sweeps round the heap sixteen times as fast. Each free searches the stretch that it moves the hand over, and releases
// the blocks there that have waited a whole turn. So a block stays until a sixteenth of the heap's size has been freed
// after it, and the quarantine holds about an eighth at most. A request that finds no room empties it.
#pragma once

#include "cuda_allocator/detail/guards.cuh"
#include "cuda_allocator/detail/lookup.cuh"

namespace cuda_allocator {
namespace detail {

constexpr u32 SWEEP_SPEED = 16;
// One thread checks no more of a block's poison, since others may be waiting for the slot. The host checks all.
constexpr u64 MOST_CHECKED_POISON = PAGE_BYTES;

CUDA_ALLOCATOR_FN Checks* checks_of(Region region) { return &region.control()->checks; }

// Where the hand is, in pages and wrapping.
CUDA_ALLOCATOR_FN u32 quarantine_time(u64 freed_bytes) {
  return u32(freed_bytes * SWEEP_SPEED / PAGE_BYTES) % Trailer::IS_FREED;
}

CUDA_ALLOCATOR_FN void report_stray(Region region, Stray stray) {
  Checks* checks = checks_of(region);
  if (fetch_add<relaxed>(&checks->strays, u64(1))) return;
  Stray& first = checks->first_stray;
  first.address = stray.address, first.size = stray.size, first.offset = stray.offset;
  exchange<release>(&first.kind, stray.kind);
}

// Checks the guard of a block that this thread has made changing, and its poison if it `was_freed`.
CUDA_ALLOCATOR_OUTLINED void verify_slot(Region region, Slot slot, u64 size, bool was_freed) {
  u64 poisoned = was_freed ? smaller(size, MOST_CHECKED_POISON) : 0, end = slot.trailer_offset();
  u64 offset = slot.first_change(0, poisoned, POISON_BYTE);
  if (offset == poisoned) offset = slot.first_change(size, end, GUARD_BYTE);
  if (offset < end)
    report_stray(region, {u64(slot.start), size, offset, was_freed ? Stray::after_free : Stray::overrun});
}

CUDA_ALLOCATOR_FN void release_slot(Region region, Slot slot) {
  if (look_up(region, slot.start, true)) increase(&checks_of(region)->balance, -slot.weight());
}

// This thread has made its block changing.
CUDA_ALLOCATOR_FN void leave_quarantine(Region region, Slot slot) {
  exchange<relaxed>(&slot.trailer()->tagged, u64(0));
  release_slot(region, slot);
  fetch_add<release>(&checks_of(region)->quarantined, -u64(1));
}

// The size of the slot's block, if that has been in quarantine for `age` pages and this thread now has it. The slot may
// be anyone's meanwhile. Only a trailer's word passes the swap, and only while its block is in quarantine.
CUDA_ALLOCATOR_FN u64 seize_if_due(Region region, Slot slot, u32 age) {
  Checks* checks = checks_of(region);
  Trailer found = slot.read_trailer();
  if (!found.is_freed() || !slot.is_guarded_by(found, load<relaxed>(&checks->salt))) return 0;
  if ((quarantine_time(load<relaxed>(&checks->freed_bytes)) - found.status()) % Trailer::IS_FREED < age) return 0;
  bool is_seized = replace<acquire>(&slot.trailer()->tagged, found.tagged, found.tagged_as(Trailer::IS_CHANGING));
  return is_seized ? found.size() : 0;
}

CUDA_ALLOCATOR_OUTLINED bool release_if_due(Region region, Slot slot, u32 age) {
  u64 size = seize_if_due(region, slot, age);
  if (!size) return false;
  verify_slot(region, slot, size, true);
  leave_quarantine(region, slot);
  return true;
}

// Releases the due blocks that start within `bytes` of an offset, which wraps. True if there was one.
CUDA_ALLOCATOR_OUTLINED bool sweep(Region region, u64 offset, u64 bytes, u32 age) {
  const Region now = Extent::of(region).applied_to(region);
  const u64 heap_bytes = u64(now.pages) * PAGE_BYTES;
  bool has_released = false;
#pragma unroll 1
  for (bytes = smaller(bytes, heap_bytes); bytes;) {
    offset %= heap_bytes;
    Slots slots = Slots::on(now, offset / PAGE_BYTES);
    u32 from = offset - u64(slots.page) * PAGE_BYTES, stretch = smaller<u64>(bytes, PAGE_BYTES - offset % PAGE_BYTES);
    u32 index = slots.count ? (from + slots.slot_bytes - 1) / slots.slot_bytes : 0;
#pragma unroll 1
    for (; index < slots.count && index * slots.slot_bytes < from + stretch; index++) {
      if (slots.is_taken(now, index)) has_released |= release_if_due(region, slots.at(now, index), age);
    }
    offset += stretch, bytes -= stretch;
  }
  return has_released;
}

// Takes in a poisoned block that this thread has made changing.
CUDA_ALLOCATOR_FN void enter_quarantine(Region region, Slot slot, Trailer trailer) {
  Checks* checks = checks_of(region);
  u64 clock = fetch_add<relaxed>(&checks->freed_bytes, slot.bytes);
  exchange<release>(&slot.trailer()->tagged,
                    trailer.tagged_as(Trailer::IS_FREED | quarantine_time(clock + slot.bytes)));
  // Both sides update this word, so either a starved thread's search sees the block, or this thread sees that one.
  release_fence();
  bool is_needed = fetch_add<fenced_and_deferred>(&checks->starved, u64(0));
  acquire_deferred();
  if (is_needed) release_if_due(region, slot, 0);
  u32 turn = smaller(Extent::of(region).applied_to(region).pages, Trailer::IS_FREED / 2);
  sweep(region, clock * SWEEP_SPEED, slot.bytes * SWEEP_SPEED, turn);
}

// Repeats `allocate` while it empties the quarantine, together with the other threads that have found no room.
template <class Allocate>
CUDA_ALLOCATOR_FN void* allocate_from_quarantine(Region region, Allocate allocate) {
  Checks* checks = checks_of(region);
  release_fence();
  fetch_add<fenced_and_deferred>(&checks->starved, u64(1));
  acquire_deferred();
  auto quarantined = [checks] { return load<acquire>(&checks->quarantined); };

  void* block = nullptr;
  u64 end = load<relaxed>(&checks->next_page) + Extent::of(region).applied_to(region).pages;
#pragma unroll 1
  while (!block && quarantined()) {
    release_fence();
    u64 page = fetch_add<fenced_and_deferred>(&checks->next_page, u64(1));
    acquire_deferred();
    // A page whose number has been taken must be searched, since other threads count on that.
    if (sweep(region, page * PAGE_BYTES, PAGE_BYTES, 0)) block = allocate();
    if (page >= end) break;
  }
  // Others may still be releasing what they have found. It waits while they get on, since a block whose trailer is
  // destroyed never leaves.
#pragma unroll 1
  for (u64 least = ~0ull, before = 0; !block && least && least != before; block = allocate()) {
    before = least;
#pragma unroll 1
    for (u32 looks = 0; looks < 4 * PATIENCE && (least = smaller(least, quarantined())); looks++) pause();
  }
  fetch_add<relaxed>(&checks->starved, -u64(1));
  return block;
}

}  // namespace detail
}  // namespace cuda_allocator

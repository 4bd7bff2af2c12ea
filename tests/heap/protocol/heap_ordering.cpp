// Simulated lanes as ThreadSanitizer's threads: in every schedule, a block's last owner must happen before
// its next, through the header's own atomics and `converge`. Usage: heap_ordering FIRST_SEED SEEDS
#define LANES_ARE_THREADS
#define CUDA_ALLOCATOR_WARP <simulated_warp.h>
#include "seeds.h"
#include "test_heap.h"

// Writes where any two overlapping blocks of these sizes meet.
static void touch(void* block, size_t bytes) {
  watch_accesses(true);
  for (size_t at = 0; at < bytes; at += 4096) static_cast<volatile char*>(block)[at] = 1;
  watch_accesses(false);
}

// Few slots, so that a lane often takes one that was freed after it reserved.
static void hand_blocks_on(u32 seed) {
  constexpr u32 SIZES[] = {4096, 8192, 16384, 24576, PAGE_BYTES, 2 * PAGE_BYTES};
  std::mt19937 random(seed);
  TestHeap test(1 + random() % 6, FULL_PRECISION);
  u32 warps = 2 + random() % 3, width = 1 + random() % 5, sizes[] = {SIZES[random() % 4], SIZES[random() % 6]};
  simulation::run(seed, warps, width, [&](u32) {
    for (u32 step = 0; step < 12; step++) {
      u32 bytes = sizes[simulation::dice() % 4 == 0];
      void* block = test.heap().malloc(bytes);
      if (block) touch(block, bytes);
      test.heap().free(block);
    }
  });
  REQUIRE(test.validate() == 0);
}

int main(int argc, char** argv) {
  Seeds seeds(argc, argv);
  watch_accesses(false);
  seeds.each(hand_blocks_on);
  watch_accesses(true);
}

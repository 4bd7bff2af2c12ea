// The promises of many warps' `Local`s under the seeded scheduler. Usage: heap_local_warps FIRST_SEED SEEDS
#define CUDA_ALLOCATOR_WARP <simulated_warp.h>
#include <array>
#include <optional>

#include "seeds.h"

using cuda_allocator::Local;

// The lanes of a warp have different estimates and heaps, and together want several times what the heaps have.
static void warps_share_what_can_be_promised(u32 seed) {
  constexpr u32 WARP_COUNT = 4, LOCALS_EACH = 16;
  std::mt19937 random(seed);
  TestHeap heaps[] = {{16, 0}, {16, 0}};
  u32 width = 1 + random() % 32, taken_pages = random() % 14;
  if (taken_pages) REQUIRE(heaps[1].heap().malloc(taken_pages * PAGE_BYTES));

  std::vector<std::array<std::optional<Local>, LOCALS_EACH>> locals(WARP_COUNT * WARP_LANES);
  simulation::run(seed, WARP_COUNT, width, [&](u32 thread) {
    for (auto& local : locals[thread]) local.emplace(heaps[random() % 2].heap(), random() % 8 ? 1 << 20 : 100);
  });
  REQUIRE(heaps[0].promised() > 0 && heaps[0].promised() <= heaps[0].bytes() / 4);
  REQUIRE(heaps[1].promised() <= saturating_sub(8, taken_pages) * PAGE_BYTES);

  simulation::run(seed, WARP_COUNT, width, [&](u32 thread) {
    void* blocks[LOCALS_EACH];
    for (u32 at = 0; at < LOCALS_EACH; at++) REQUIRE(blocks[at] = locals[thread][at]->malloc(16));
    for (u32 at = 0; at < LOCALS_EACH; at++) locals[thread][at]->free(blocks[at]), locals[thread][at].reset();
  });
  for (const TestHeap& heap : heaps) REQUIRE(heap.promised() == 0 && heap.failures() == 0);
  REQUIRE(heaps[0].validate() == 0 && heaps[1].validate() == (taken_pages > 0));
}

int main(int argc, char** argv) { Seeds(argc, argv).each(warps_share_what_can_be_promised); }

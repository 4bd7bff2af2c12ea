// Copying and clearing with each number of lanes. The blocks have exact lengths, so that AddressSanitizer
// sees an access past either end.
#define CUDA_ALLOCATOR_WARP <simulated_warp.h>
#include "test_heap.h"

// One lane has a block of `units`, and another one of any length. The rest only help.
static void lanes_fill_blocks(u32 seed, u32 helpers, u32 units, bool clears) {
  std::fprintf(stderr, "\r%u lanes, %u units, clears %d ", helpers, units, clears);
  std::mt19937 random(seed);
  u32 lanes = 0;
  while (count_ones(lanes) < helpers) lanes |= 1u << random() % WARP_LANES;
  std::vector<Unit> from[WARP_LANES], to[WARP_LANES];
  for (u32 length : {u32(1 + random() % (3 * OWN_UNITS)), units}) {
    u32 owner = random_set_bit(lanes, random());
    from[owner] = std::vector<Unit>(length);
    to[owner] = std::vector<Unit>(length, Unit{~0u, ~0u, ~0u, ~0u});
    for (u32 at = 0; at < length && !clears; at++) from[owner][at] = {at, owner, seed, 1};
  }
  simulation::run(seed, 1, WARP_LANES, [&](u32 lane) {
    if (!(lanes >> lane & 1)) return;
    fill(lanes, to[lane].data(), clears ? nullptr : from[lane].data(), to[lane].size());
    // The owner may use its block at once.
    REQUIRE(to[lane].empty() || !std::memcmp(to[lane].data(), from[lane].data(), to[lane].size() * UNIT_BYTES));
  });
}

int main() {
  u32 seed = 0;
  for (u32 helpers = 1; helpers <= WARP_LANES; helpers++) {
    // Around the longest block that a lane moves alone, and around whole stretches of 1, 8 and 32 lanes.
    for (u32 edge : {OWN_UNITS, 160u, 256u, 768u, 1024u, 3072u, 4096u}) {
      for (u32 units : {edge - 1, edge, edge + 1}) {
        for (bool clears : {false, true}) lanes_fill_blocks(seed++, helpers, units, clears);
      }
    }
  }
}

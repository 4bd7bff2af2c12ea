// The protocol and its warp glue under the seeded scheduler. Usage: scheduled FIRST_SEED SEEDS
#define CUDA_ALLOCATOR_WARP <simulated_warp.h>
#include "workload.h"

// Small heaps, where pages change hands all the time and exhaustion is common.
static void churn(u32 seed) {
  std::mt19937 random(seed);
  u32 pages = 2 + random() % (random() % 2 ? 12 : 200), octaves = 1 + random() % 17;
  u32 warps = 2 + random() % 5, width = random() % 2 ? 1 + random() % 3 : 1 + random() % 32;
  u32 precision = random() % 5, row_shift = random() % 3;
  bool lanes_agree = random() % 2;
  TestHeap test(pages, precision, row_shift);
  std::vector<std::atomic<void*>> mailboxes(4);
  std::vector<Worker<std::minstd_rand>> workers;
  for (u32 i = 0; i < warps * 32; i++) workers.emplace_back(test.heap(), std::minstd_rand(random()), mailboxes);
  // A few sizes make threads meet in the same slabs.
  std::vector<size_t> sizes(1 + random() % 6);
  for (size_t& size : sizes) size = workers[0].draw(octaves);

  simulation::run(seed, warps, width, [&](u32 thread) {
    for (u32 step = 0; step < 4 + 120 / width; step++) {
      workers[thread].step(sizes[(lanes_agree ? step + thread / 32 : simulation::dice()) % sizes.size()]);
    }
  });
  u64 live = 0, nulls = 0;
  for (auto& worker : workers) live += worker.live(), nulls += worker.nulls;
  for (auto& mailbox : mailboxes) live += mailbox != nullptr;
  REQUIRE(test.validate() == live && test.failures() == nulls);
  simulation::run(seed + 1, warps, width, [&](u32 thread) { workers[thread].finish(); });
  require_drained(test, mailboxes);
}

// Lanes that together want exactly what the heap holds all get it.
static void exact_fit(u32 seed) {
  std::mt19937 random(seed);
  u32 warps = 2 + random() % 4, width = 4 << random() % 4, bytes = 2048 << random() % 5;
  u32 pages = (warps * width * bytes + PAGE_BYTES - 1) / PAGE_BYTES;
  TestHeap test(pages, FULL_PRECISION, random() % 3);
  simulation::run(seed, warps, width, [&](u32) { REQUIRE(test.heap().malloc(bytes)); });
  REQUIRE(test.validate() == warps * width);
}

int main(int argc, char** argv) {
  REQUIRE(argc == 3);
  u32 first = std::atoi(argv[1]), seeds = std::atoi(argv[2]);
  for (u32 seed = first; seed < first + seeds; seed++) {
    std::fprintf(stderr, "\rseed %u ", seed);
    churn(seed);
    // A thread that runs out of patience may rightly fail.
    if (PATIENCE > 1000) exact_fit(seed);
  }
}

// Growth under real threads, with a host that is one too, for ThreadSanitizer. Usage: heap_growth_threads ROUNDS
#include <thread>

#include "growing_heap.h"
#include "heap_workload.h"

// Threads that happen to run one after another need too little to reach the host. These blocks need it in any order:
// the first group also holds the hints, so one group's worth takes a second, and two take a third.
static void take_whole_groups(Heap heap, u32 groups) {
  size_t bytes = size_t(groups) * GROUP_PAGES * PAGE_BYTES;
  void* block = heap.malloc(bytes);
  if (block) stamp(block, bytes, groups);
  heap.free(block);
}

static void launch(GrowingHeap& test, u32 seed) {
  constexpr u32 THREADS = 6;
  std::atomic<u32> running{THREADS};
  std::vector<std::thread> threads;
  for (u32 thread = 0; thread < THREADS; thread++) {
    threads.emplace_back([&, thread] {
      // Shared mailboxes would synchronise the threads, and so hide races.
      std::vector<std::atomic<void*>> own(8);
      Worker<std::minstd_rand> worker(test.heap(), std::minstd_rand(seed * THREADS + thread + 1), own);
      for (u32 step = 0; step < 60; step++) {
        if (step == 30 && thread < 2) take_whole_groups(test.heap(), thread + 1);
        worker.step(worker.draw(16)), std::this_thread::yield();
      }
      worker.finish();
      for (std::atomic<void*>& mailbox : own) test.heap().free(mailbox);
      running.fetch_sub(1, std::memory_order_relaxed);
    });
  }
  while (running.load(std::memory_order_relaxed)) test.host().poll(), std::this_thread::yield();
  for (std::thread& thread : threads) thread.join();
  REQUIRE(test.settled().validate() == 0);
}

int main(int argc, char** argv) {
  REQUIRE(argc == 2);
  for (u32 round = 0, rounds = std::atoi(argv[1]); round < rounds; round++) {
    constexpr u32 MOST_GROUPS = 40;
    GrowingHeap test(8, MOST_GROUPS, 2, 1ull << 50);
    bool is_limited = round % 2;
    test.limit = is_limited ? 2 : MOST_GROUPS;
    launch(test, round), test.trim(), launch(test, round + rounds);
    REQUIRE(test.host().grants > 0);
    REQUIRE((test.host().refusals > 0) == is_limited);
    REQUIRE((test.failures() > 0) == is_limited);
  }
}

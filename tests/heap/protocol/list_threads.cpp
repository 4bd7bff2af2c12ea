// Real threads that push on lists, for ThreadSanitizer. Usage: list_threads ROUNDS
#include <random>
#include <thread>

#include "list_model.h"

constexpr u32 THREADS = 6;

// Meanwhile another thread reads a copy of a list from before.
template <u32 WORDS>
static void push_together(u32 seed, u32 pages, u32 lists, bool has_room) {
  TestHeap test(pages, 0);
  ListModel<WORDS> model(test, lists, THREADS);
  for (u32 launch = 0; launch < 2; launch++) {
    std::vector<std::thread> threads;
    threads.emplace_back([copy = model.lists[0]] {
      for (const auto& element : copy) REQUIRE(element.words[0] != 0);
    });
    for (u32 thread = 0; thread < THREADS; thread++) {
      threads.emplace_back([&, thread] {
        std::minstd_rand random(seed * THREADS + thread + 1);
        for (u32 step = 0; step < 200; step++) {
          model.push(thread, random() % lists);
          if (random() % 4 == 0) std::this_thread::yield();
        }
      });
    }
    for (std::thread& thread : threads) thread.join();
    model.settle();
  }
  REQUIRE((model.refusals() == 0) == has_room);
}

int main(int argc, char** argv) {
  REQUIRE(argc == 2);
  for (u32 round = 0, rounds = std::atoi(argv[1]); round < rounds; round++) {
    push_together<1>(round, 32, 1, true);
    push_together<3>(round, 32, 50, true);
    push_together<64>(round, 6, 2, false);
  }
}

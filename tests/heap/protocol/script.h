// What the scripts of the heap, the list and the table share. A script is any string of bytes, read as a `Setup` and
// then as `Step`s for simulated warps. The fuzzer evolves scripts, and the tests run random ones.
#pragma once

#include <random>
#include <vector>

#include "test_heap.h"

inline std::vector<u8> random_script(u32 seed) {
  std::mt19937 random(seed);
  std::vector<u8> bytes(random() % 512);
  for (u8& byte : bytes) byte = random();
  return bytes;
}

// Records of a fixed length keep their meaning when the fuzzer splices two scripts.
template <class Setup, class Step>
struct Script {
  Setup setup;
  std::vector<Step> steps;

  // False if the bytes are too few for one step.
  bool read(const u8* bytes, size_t length) {
    if (length < sizeof(Setup) + sizeof(Step)) return false;
    std::memcpy(&setup, bytes, sizeof setup);
    steps.resize((length - sizeof setup) / sizeof(Step));
    std::memcpy(steps.data(), bytes + sizeof setup, steps.size() * sizeof(Step));
    return true;
  }

  void keep_at_most(size_t count) { steps.resize(smaller(steps.size(), count)); }
};

// Lets a step choose the atomic at which a lane stalls, and for how long.
class Stalls {
 public:
  explicit Stalls(size_t threads) : stalls_(threads) {}

  // The thread passes `atomics_before` atomics, and sleeps for `turns` of the scheduler at the next.
  void plan(u32 thread, u32 atomics_before, u32 turns) { stalls_[thread] = {atomics_before, turns}; }

  // For `simulation::run`. The count wraps around after the stall, so that a plan gives only one.
  auto delays() {
    return [this] {
      Stall& stall = stalls_[simulation::current];
      return stall.atomics_before-- ? 0 : stall.turns;
    };
  }

 private:
  struct Stall {
    u32 atomics_before, turns;
  };

  std::vector<Stall> stalls_;
};

// Mostly a few lanes, which keeps a script quick, and at times a whole warp.
inline u32 warp_width(u8 choice) { return 1 + choice % (choice < 192 ? 4 : 32); }

// Runs one launch, in which each thread calls `act(thread, step)` for the steps that name its warp and lane, and stalls
// where they say.
template <class Step, class Act>
void launch_steps(u32 seed, u32 warps, u32 width, const Step* first, const Step* end, Act act) {
  Stalls stalls(warps * 32);
  auto work = [&](u32 thread) {
    u32 lane = thread % 32;
    for (const Step* step = first; step != end; step++) {
      if (step->warp % warps != thread / 32 || step->lanes >> lane % 8 & 1) continue;
      bool is_stalled = step->stalled_lane % width == lane;
      stalls.plan(thread, step->stalled_atomic % 32u, is_stalled ? 1u << step->stall % 13 : 0);
      act(thread, *step);
    }
  };
  simulation::run(seed, warps, width, work, stalls.delays());
}

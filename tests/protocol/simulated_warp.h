// Warps of 32 lanes as coroutines, under a seeded scheduler that can pause a lane at any atomic.
// It stands in for the header's warp.cuh, and stops at any misuse of a warp-wide operation.
#pragma once

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <memory>
#include <random>
#include <vector>

namespace simulation {

using u32 = unsigned;
using u64 = unsigned long long;

constexpr size_t STACK_BYTES = 64 * 1024;
constexpr u64 MOST_SWITCHES = 200'000'000;  // more than this is a livelock

struct Lane {
  enum { runnable, diverged, meeting, finished } state = runnable;
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
  u64 wakes_at = 0;
  u32 site = 0, mask = 0, offered = 0;
  u32 values[32];
};

inline std::vector<Lane> lanes;
inline std::function<void(u32)> body;
inline ucontext_t scheduler;
inline std::mt19937 dice;
inline u64 now;
inline u32 current, pause_odds;
inline bool running = false;

inline void fail(const char* why) { std::fprintf(stderr, "simulation: %s\n", why), std::abort(); }
inline Lane* warp() { return &lanes[current / 32 * 32]; }
inline void yield() { swapcontext(&lanes[current].context, &scheduler); }

// Waits for every lane of `mask`, and gives what each offered.
inline const u32* meet(u32 site, u32 mask, u32 value) {
  static u32 alone[32];
  if (!running) return alone[0] = value, alone;
  Lane& self = lanes[current];
  if (!(mask >> current % 32 & 1)) fail("a lane is missing from its own mask");
  self.state = Lane::meeting, self.site = site, self.mask = mask, self.offered = value;
  bool complete = true;
  for (u32 i = 0; i < 32; i++) {
    if (mask >> i & 1) complete &= warp()[i].state == Lane::meeting && warp()[i].mask == mask;
  }
  if (!complete) return yield(), self.values;
  for (u32 i = 0; i < 32; i++) {
    if (!(mask >> i & 1)) continue;
    if (warp()[i].site != site) fail("lanes met in different operations");
    for (u32 from = 0; from < 32; from++) warp()[i].values[from] = warp()[from].offered;
    warp()[i].state = Lane::runnable;
  }
  return self.values;
}

// Lets lanes that wait where the current one does go on together: usually all, sometimes only some.
inline void reconverge() {
  u32 wanted = (dice() % 4 ? ~0u : u32(dice())) | 1u << current % 32, mask = 0;
  for (u32 i = 0; i < 32; i++) {
    if (wanted >> i & 1 && warp()[i].state == Lane::diverged && warp()[i].site == lanes[current].site) mask |= 1u << i;
  }
  for (u32 i = 0; i < 32; i++) {
    if (mask >> i & 1) warp()[i].state = Lane::runnable, warp()[i].mask = mask;
  }
}

inline void start_lane() {
  body(current);
  lanes[current].state = Lane::finished;
}

// Runs `work(thread)` in the first `width` lanes of each of `warps` warps.
inline void run(u32 seed, u32 warps, u32 width, std::function<void(u32)> work) {
  dice.seed(seed);
  pause_odds = 8 << dice() % 8;
  body = work;
  lanes.resize(warps * 32);
  std::vector<u32> alive;
  for (u32 i = 0; i < lanes.size(); i++) {
    Lane& lane = lanes[i];
    lane.state = i % 32 < width ? Lane::runnable : Lane::finished;
    lane.wakes_at = 0;
    if (lane.state == Lane::finished) continue;
    getcontext(&lane.context);
    lane.context.uc_stack = {lane.stack.get(), 0, STACK_BYTES};
    lane.context.uc_link = &scheduler;
    makecontext(&lane.context, start_lane, 0);
    alive.push_back(i);
  }
  running = true;
  for (now = 0; !alive.empty(); now++) {
    if (now > MOST_SWITCHES) fail("the lanes never finish");
    u32 choice = dice() % alive.size();
    Lane& lane = lanes[current = alive[choice]];
    // Waiting a while lets the other lanes catch up.
    if (lane.state == Lane::diverged && dice() % (4 * width) == 0) reconverge();
    if (lane.state != Lane::runnable || lane.wakes_at > now) continue;
    swapcontext(&scheduler, &lane.context);
    if (lane.state == Lane::finished) alive.erase(alive.begin() + choice);
  }
  running = false;
}

}  // namespace simulation

namespace cuda_allocator {
namespace detail {

inline u32 lane() { return simulation::running ? simulation::current % 32 : 0; }
inline u32 lanes_below() { return (1u << lane()) - 1; }
inline u32 warp_position() { return simulation::running ? simulation::current / 32 : 0; }

inline u32 active_lanes(u32 line = __builtin_LINE(), const char* file = __builtin_FILE()) {
  if (!simulation::running) return 1;
  simulation::Lane& self = simulation::lanes[simulation::current];
  self.state = simulation::Lane::diverged;
  self.site = line ^ u32(u64(file)) << 10;
  simulation::yield();
  return self.mask;
}

template <class Test>
u32 lanes_where(u32 lanes, const u32* values, Test test) {
  u32 result = 0;
  for (u32 left = lanes; left; left &= left - 1) result |= u32(test(values[lowest(left)])) << lowest(left);
  return result;
}

inline u32 ballot(u32 lanes, bool vote) {
  return lanes_where(lanes, simulation::meet(1, lanes, vote), [](u32 value) { return value != 0; });
}

inline u32 match(u32 lanes, u32 key) {
  return lanes_where(lanes, simulation::meet(2, lanes, key), [key](u32 value) { return value == key; });
}

inline u32 lanes_sharing(const void* heap, u32 line = __builtin_LINE(), const char* file = __builtin_FILE()) {
  u32 lanes = active_lanes(line, file);
  return match(lanes, u32(u64(heap))) & match(lanes, u64(heap) >> 32);
}

inline u32 shuffle(u32 lanes, u32 value, u32 from) {
  if (from >= 32 || !(lanes >> from & 1)) simulation::fail("a shuffle reads a lane outside its mask");
  return simulation::meet(3, lanes, value)[from];
}

inline u32 union_of(u32 lanes, u32 bits) {
  u32 all = 0;
  lanes_where(lanes, simulation::meet(4, lanes, bits), [&all](u32 value) { return (all |= value) != 0; });
  return all;
}

inline void converge(u32 lanes) { simulation::meet(5, lanes, 0); }

inline void before_atomic() {
  using namespace simulation;
  if (!running) return;
  if (dice() % pause_odds == 0) lanes[current].wakes_at = now + (1u << dice() % 14);
  yield();
}

inline void pause() { before_atomic(); }

}  // namespace detail
}  // namespace cuda_allocator

// Runs any bytes as a program for simulated warps on a table: they choose the table, its host, each operation and its
// key, and the atomic at which a lane stalls. The fuzzer and `table_scheduled.cpp` share it.
#pragma once

#define CUDA_ALLOCATOR_WARP <simulated_warp.h>
#include "script.h"
#include "table_workload.h"

namespace table_script {

struct Setup {
  u8 shape, buckets, warps, width, hash_seed, schedule_seed, host;
};

// One operation, for some lanes of one warp.
struct Step {
  u8 warp;
  u8 lanes;  // lane i takes part if bit i is clear
  u8 operation, key;
  u8 variety;  // how much the operation and the key differ from lane to lane
  u8 stalled_atomic, stall;
};

inline void run(const u8* bytes, size_t length) {
  constexpr u32 BUCKETS[] = {1, 1, 2, 2, 3, 3, 5, 7, 13, 37};
  Script<Setup, Step> script;
  if (!script.read(bytes, length)) return;
  const Setup& setup = script.setup;
  const std::vector<Step>& steps = script.steps;
  u32 warps = 1 + setup.warps % 4, width = 1 + setup.width % 4;
  u32 buckets = BUCKETS[setup.buckets % 10];
  HostKind host = HostKind(setup.host % HOST_KINDS);

  with_table_workload(setup.shape, buckets, setup.hash_seed, warps * width, host, [&](auto& workload) {
    simulation::meanwhile = [&] { workload.poll_host(); };
    Stalls stalls(warps * 32);
    auto work = [&](u32 thread) {
      u32 warp = thread / 32, lane = thread % 32;
      for (const Step& step : steps) {
        if (step.warp % warps != warp || step.lanes >> lane & 1) continue;
        stalls.plan(thread, (step.stalled_atomic + lane) % 16u, 1u << step.stall % 10);
        workload.step(warp * width + lane, step.operation + lane * (step.variety % 3),
                      step.key + lane * (step.variety / 128));
      }
    };
    simulation::run(setup.schedule_seed, warps, width, work, stalls.delays());
    workload.require_accounted();
  });
  simulation::meanwhile = {};
}

}  // namespace table_script

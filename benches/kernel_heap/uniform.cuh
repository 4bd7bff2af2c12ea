// A burst whose sizes are drawn anew for each round. `free_all` ends it.
#pragma once

#include "workloads.cuh"

// A multiple of 4, uniform from `low` to `high`.
__device__ inline unsigned uniform_size(unsigned item, unsigned low, unsigned high, unsigned seed) {
  return low + mix(item + mix(seed)) % ((high - low) / 4 + 1) * 4;
}

extern "C" __global__ void allocate_uniformly(Heap heap, void** blocks, unsigned n, unsigned low, unsigned high,
                                              unsigned seed) {
  unsigned i = thread_index();
  if (i < n) blocks[i] = heap.alloc(uniform_size(i, low, high, seed));
}

// Writes i to both ends of block i, or `verifies` that it is still there.
extern "C" __global__ void stamp_uniformly(unsigned** blocks, unsigned n, unsigned low, unsigned high, unsigned seed,
                                           bool verifies, Tally* tally) {
  unsigned i = thread_index();
  if (i >= n) return;
  unsigned *words = blocks[i], last = uniform_size(i, low, high, seed) / 4 - 1;
  if (!words) atomicAdd(&tally->nulls, 1);
  else if (!verifies) words[0] = words[last] = i;
  else if (words[0] != i || words[last] != i) atomicAdd(&tally->corrupt, 1);
}

// Workloads for launches that are too small to hide a call's latency, and for long copies.
#pragma once

#include "uniform.cuh"

// Each thread takes a block of `low` to `high` bytes, marks it and frees it, `rounds` times.
extern "C" __global__ void short_lived(Heap heap, unsigned n, unsigned rounds, unsigned low, unsigned high,
                                       Tally* tally) {
  unsigned i = thread_index();
  if (i >= n) return;
  for (unsigned round = 0; round < rounds; round++) {
    auto* block = (unsigned*)heap.alloc(uniform_size(i, low, high, round + 1));
    if (!block) {
      atomicAdd(&tally->nulls, 1);
      continue;
    }
    atomicExch(block, i);
    if (atomicExch(block, 0) != i) atomicAdd(&tally->corrupt, 1);
    heap.release(block);
  }
}

// Each thread doubles one block from 16 B to `most`, and frees it.
extern "C" __global__ void doubling(Heap heap, unsigned n, unsigned most, Tally* tally) {
  unsigned i = thread_index(), size = 16;
  if (i >= n) return;
  unsigned* block = (unsigned*)heap.alloc(size);
  for (; block && size < most; size *= 2) {
    block[size / 4 - 1] = i;
    unsigned* grown = (unsigned*)resize(heap, block, size, 2 * size);
    if (!grown) break;
    block = grown;
    if (block[size / 4 - 1] != i) atomicAdd(&tally->corrupt, 1);
  }
  if (size < most) atomicAdd(&tally->nulls, 1);
  if (block) heap.release(block);
}

// The first thread resizes one block.
extern "C" __global__ void resize_one(Heap heap, void** blocks, unsigned at, unsigned from, unsigned to, Tally* tally) {
  if (thread_index() != 0) return;
  if (void* block = resize(heap, blocks[at], from, to)) blocks[at] = block;
  else atomicAdd(&tally->nulls, 1);
}

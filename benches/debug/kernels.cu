#include <cuda_allocator.cuh>

// Each thread keeps four blocks of 16 B to 1 KiB, and replaces one at each step. It counts those that it finds changed.
extern "C" __global__ void churn(cuda_allocator::Heap heap, unsigned steps, unsigned* faults) {
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned* blocks[4] = {};
  for (unsigned step = 0, random = thread; step < steps + 4; step++) {
    unsigned*& block = blocks[step % 4];
    if (step >= 4 && (!block || *block != thread)) atomicAdd(faults, 1);
    heap.free(block);
    random = random * 1664525 + 1013904223;
    block = step < steps ? static_cast<unsigned*>(heap.malloc(16 + (random >> 22) % 1009)) : nullptr;
    if (block) *block = thread;
  }
}

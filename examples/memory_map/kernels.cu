#include <cuda_allocator.cuh>

// Each thread makes a block, and two in three free theirs. Every 256th block is a large one.
extern "C" __global__ void scatter(cuda_allocator::Heap heap) {
  unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned random = thread * 2654435761u >> 12;
  void* block = heap.malloc(threadIdx.x == 0 ? 65536 + random % 262144 : 16 + random % 1024);
  __syncthreads();
  if (blockIdx.x % 3 != 0) heap.free(block);
}

// Keeps its stream busy for a while.
extern "C" __global__ void linger(long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) {
  }
}

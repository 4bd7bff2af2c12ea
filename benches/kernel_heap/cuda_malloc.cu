// The workloads on CUDA's own in-kernel allocator.
struct Heap {
  unsigned long long unused;

  __device__ void* alloc(size_t size) const { return malloc(size); }
  __device__ void release(void* block) const { free(block); }
};

#include "irregular.cuh"

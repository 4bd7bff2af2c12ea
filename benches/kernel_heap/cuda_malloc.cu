// The workloads on CUDA's own in-kernel allocator, or on the heap that `link` gives them.
struct Heap {
  unsigned long long unused;

  __device__ void* alloc(size_t size) const { return malloc(size); }
  __device__ void release(void* block) const { free(block); }
};

#include "few_threads.cuh"
#include "irregular.cuh"
#include "uniform.cuh"

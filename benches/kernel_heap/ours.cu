// The workloads on this crate's heap.
#include <cuda_allocator.cuh>

#define HAS_RESIZE
struct Heap {
  cuda_allocator::Heap heap;

  __device__ void* alloc(size_t size) const { return heap.malloc(size); }
  __device__ void release(void* block) const { heap.free(block); }
  __device__ void* resize(void* block, size_t, size_t to) const { return heap.realloc(block, to); }
};

#include "irregular.cuh"

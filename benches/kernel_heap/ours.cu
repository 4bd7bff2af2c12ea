// The workloads on this crate's heap.
#include <cuda_allocator.cuh>

// wrappers.cuh puts a type here that makes the same calls out of line.
#ifndef HEAP_CALLS
#define HEAP_CALLS cuda_allocator::Heap
#endif

#define HAS_RESIZE
struct Heap {
  HEAP_CALLS heap;

  __device__ void* alloc(size_t size) const { return heap.malloc(size); }
  __device__ void release(void* block) const { heap.free(block); }
  __device__ void* resize(void* block, size_t, size_t to) const { return heap.realloc(block, to); }
};

#include "aged.cuh"
#include "few_threads.cuh"
#include "irregular.cuh"
#include "uniform.cuh"

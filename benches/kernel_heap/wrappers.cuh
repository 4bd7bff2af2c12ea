// The heap's calls behind functions that are not inlined, as a program with its own allocator interface has
// them. Put this before a source that takes its heap as `HEAP_CALLS`.
#pragma once

#include <cuda_allocator.cuh>

namespace wrappers {

__device__ __noinline__ void* take(cuda_allocator::Heap heap, size_t bytes);
__device__ __noinline__ void* take_zeroed(cuda_allocator::Heap heap, size_t count, size_t bytes);
__device__ __noinline__ void* take_aligned(cuda_allocator::Heap heap, size_t alignment, size_t bytes);
__device__ __noinline__ void* change(cuda_allocator::Heap heap, void* block, size_t bytes);
__device__ __noinline__ void give(cuda_allocator::Heap heap, void* block);
__device__ __noinline__ size_t measure(cuda_allocator::Heap heap, const void* block);

struct Heap {
  cuda_allocator::Heap heap;

  __device__ void* malloc(size_t bytes) const { return take(heap, bytes); }
  __device__ void* calloc(size_t count, size_t bytes) const { return take_zeroed(heap, count, bytes); }
  __device__ void* aligned_alloc(size_t alignment, size_t bytes) const { return take_aligned(heap, alignment, bytes); }
  __device__ void* realloc(void* block, size_t bytes) const { return change(heap, block, bytes); }
  __device__ void free(void* block) const { give(heap, block); }
  __device__ size_t usable_size(const void* block) const { return measure(heap, block); }
};

}  // namespace wrappers

#define HEAP_CALLS wrappers::Heap

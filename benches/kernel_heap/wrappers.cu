// The wrappers' bodies: part of a kernel's source, or a unit of their own with -rdc.
#include "wrappers.cuh"

namespace wrappers {

__device__ __noinline__ void* take(cuda_allocator::Heap heap, size_t bytes) { return heap.malloc(bytes); }

__device__ __noinline__ void* take_zeroed(cuda_allocator::Heap heap, size_t count, size_t bytes) {
  return heap.calloc(count, bytes);
}

__device__ __noinline__ void* take_aligned(cuda_allocator::Heap heap, size_t alignment, size_t bytes) {
  return heap.aligned_alloc(alignment, bytes);
}

__device__ __noinline__ void* change(cuda_allocator::Heap heap, void* block, size_t bytes) {
  return heap.realloc(block, bytes);
}

__device__ __noinline__ void give(cuda_allocator::Heap heap, void* block) { heap.free(block); }

__device__ __noinline__ size_t measure(cuda_allocator::Heap heap, const void* block) { return heap.usable_size(block); }

}  // namespace wrappers

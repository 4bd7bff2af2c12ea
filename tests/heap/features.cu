// Kernels for the calls beside malloc and free.
#include <cuda_allocator.cuh>

using cuda_allocator::Heap;
using u64 = unsigned long long;

// Resizes one block through `sizes`, and reports its address after each step.
extern "C" __global__ void resize(Heap heap, const u64* sizes, unsigned n, u64* addresses) {
  void* block = nullptr;
  for (unsigned i = 0; i < n; i++) {
    void* resized = heap.realloc(block, sizes[i]);
    addresses[i] = u64(resized);
    if (resized) block = resized;
  }
}

// Vector i gets i % 50 elements, i, i + 1 and so on, or as many as fit.
extern "C" __global__ void collect(Heap heap, cuda_allocator::Vector<unsigned>* vectors, unsigned n) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  cuda_allocator::Vector<unsigned> vector = vectors[i];
  while (vector.size() < i % 50 && vector.push(heap, i + vector.size())) continue;
  vectors[i] = vector;
}

// Twice, thread t takes t * scale bytes and fills them. It reports its part, or 1 if that was damaged.
extern "C" __global__ void scratch(Heap heap, u64 scale, u64* parts) {
  unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  u64& report = parts[blockIdx.x * blockDim.x * blockDim.y * blockDim.z + thread];
  for (unsigned round = 0; round < 2 && report != 1; round++) {
    cuda_allocator::Scratch scratch = cuda_allocator::Scratch::allocate(heap, thread * scale);
    unsigned char *part = static_cast<unsigned char*>(scratch.data()), mark = thread + blockIdx.x;
    report = u64(part);
    for (u64 i = 0; part && i < thread * scale; i++) part[i] = mark;
    __syncthreads();
    for (u64 i = 0; part && i < thread * scale; i++) {
      if (part[i] != mark) report = 1;
    }
    scratch.free(heap);
  }
}

// Thread i frees `offset` bytes into block i % n.
extern "C" __global__ void free_at(Heap heap, char** blocks, unsigned n, unsigned offset) {
  heap.free(blocks[(blockIdx.x * blockDim.x + threadIdx.x) % n] + offset);
}

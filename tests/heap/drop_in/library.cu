// A library, which frees the blocks that other units allocate.
#include "cases.h"

static __global__ void fill(unsigned** slots) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  slots[index] = new unsigned(index);
}

const void* filling_kernel() { return reinterpret_cast<const void*>(fill); }

static __global__ void drain(unsigned** slots) {
  const unsigned index = gridDim.x * blockDim.x - 1 - (blockIdx.x * blockDim.x + threadIdx.x);
  if (!slots[index] || *slots[index] != index) __trap();
  delete slots[index];
  slots[index] = nullptr;
}

void check_and_free(const Slots& slots) {
  OK(cudaGetLastError());
  OK(cudaDeviceSynchronize());
  drain<<<Slots::BLOCKS, Slots::THREADS>>>(slots.slots);
  OK(cudaGetLastError());
  OK(cudaDeviceSynchronize());
}

static __device__ void* last_block;

static __global__ void allocate_and_free(size_t bytes) {
  last_block = malloc(bytes);
  free(last_block);
}

bool fits(size_t bytes) {
  allocate_and_free<<<1, 1>>>(bytes);
  OK(cudaGetLastError());
  void* block = nullptr;
  OK(cudaMemcpyFromSymbol(&block, last_block, sizeof block));
  return block;
}

#include <cuda_allocator.cuh>

extern "C" __global__ void scale_and_add(unsigned* xs, size_t len, unsigned factor, unsigned amount) {
  for (size_t i : cuda_allocator::grid_stride(len)) xs[i] = xs[i] * factor + amount;
}

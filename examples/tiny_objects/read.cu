#include <cuda_allocator.cuh>

using cuda_allocator::Slice;

// Copies each object's byte.
extern "C" __global__ void read_each(Slice<const Slice<const unsigned char>> objects, unsigned char* out) {
  for (auto i : cuda_allocator::grid_stride(objects.size())) out[i] = objects[i][0];
}

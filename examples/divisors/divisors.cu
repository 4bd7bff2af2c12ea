#include <cuda_allocator.cuh>

// Thread i lists the divisors of i + 1 that are at most its square root. The heap counts a push that fails.
extern "C" __global__ void list_divisors(cuda_allocator::Heap heap, cuda_allocator::Vector<unsigned>* lists,
                                         unsigned n) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  cuda_allocator::Vector<unsigned> list = {};
  for (unsigned d = 1; d * d <= i + 1; d++) {
    if ((i + 1) % d == 0 && !list.push(heap, d)) break;
  }
  lists[i] = list;
}

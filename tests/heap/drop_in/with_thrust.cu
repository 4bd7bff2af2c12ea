// thrust, in a kernel and as the launcher.
#include <thrust/execution_policy.h>
#include <thrust/memory.h>
#include <thrust/sort.h>
#include <thrust/tabulate.h>

#include <cassert>

#include "cases.h"

// The threads hold more at once than CUDA's own heap has.
static __global__ void sort_in_blocks() {
  constexpr int COUNT = 50;
  auto numbers = thrust::malloc<int>(thrust::seq, 16 * 1024);
  int* first = numbers.get();
  assert(first);
  __syncthreads();
  for (int at = 0; at < COUNT; at++) first[at] = (at * 7 + threadIdx.x) % COUNT;
  thrust::stable_sort(thrust::seq, first, first + COUNT);
  for (int at = 0; at < COUNT; at++) assert(first[at] == at);
  thrust::free(thrust::seq, numbers);
}

struct NewIndex {
  __device__ unsigned* operator()(unsigned index) const { return new unsigned(index); }
};

CASE(thrust_launches_first) {
  Slots slots;
  thrust::tabulate(thrust::device, slots.slots, slots.slots + Slots::BLOCKS * Slots::THREADS, NewIndex());
  check_and_free(slots);
}

CASE(thrust_in_a_kernel) {
  OK(cudaDeviceSetLimit(cudaLimitMallocHeapSize, 64 * MIB));
  sort_in_blocks<<<2, 256>>>();
  OK(cudaGetLastError());
  OK(cudaDeviceSynchronize());
}

// Shows how a C++ program with no Rust makes a `KernelHeap` and uses it, here in a function that thrust runs.
// Build it with the CMakeLists.txt beside it, or from the checkout's top folder:
//
//   nvcc -std=c++17 -arch=native -Iinclude examples/cpp_only/main.cu -o cpp_only && ./cpp_only
#include <thrust/device_vector.h>
#include <thrust/host_vector.h>
#include <thrust/tabulate.h>

#include <cstdio>
#include <cuda_allocator.cuh>
#include <cuda_allocator/host.hpp>
#include <vector>

using u64 = unsigned long long;

constexpr unsigned NUMBERS = 1000000;

__host__ __device__ u64 collatz_step(u64 value) { return value % 2 ? 3 * value + 1 : value / 2; }

// The middle value of a number's Collatz path, which is only known once the whole path is. 0 if the heap is full.
struct MiddleOfPath {
  cuda_allocator::Heap heap;

  __device__ u64 operator()(unsigned index) const {
    cuda_allocator::Vector<u64> path;
    bool has_room = path.push(heap, index + 1);
    while (has_room && path[path.size() - 1] != 1) has_room = path.push(heap, collatz_step(path[path.size() - 1]));
    u64 middle = has_room ? path[path.size() / 2] : 0;
    path.free(heap);
    return middle;
  }
};

u64 middle_on_the_cpu(unsigned index) {
  std::vector<u64> path = {index + 1};
  while (path.back() != 1) path.push_back(collatz_step(path.back()));
  return path[path.size() / 2];
}

int main() try {
  thrust::device_vector<u64> middles(NUMBERS);
  auto heap = cuda_allocator::KernelHeap::growing();
  thrust::tabulate(middles.begin(), middles.end(), MiddleOfPath{heap});
  heap.check();

  thrust::host_vector<u64> results = middles;
  for (unsigned index = 0; index < NUMBERS; index++) {
    if (results[index] != middle_on_the_cpu(index)) throw std::runtime_error("a result differs from the CPU's");
  }
  std::printf("all %u results are as on the CPU, and the heap grew to %zu MiB\n", NUMBERS, heap.size() >> 20);
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}

// Kernels that make a heap grow at a chosen moment.
#include <cuda_allocator.cuh>

using cuda_allocator::Heap;
using u64 = unsigned long long;

// Holds its stream, so that the host is in some call by the time that the next kernel starts.
extern "C" __global__ void linger(u64 duration) {
  using cuda_allocator::detail::nanoseconds;
  for (u64 start = nanoseconds(); nanoseconds() - start < duration;) __nanosleep(10000);
}

extern "C" __global__ void never_launched_before() {}

// Each thread leaks a block, and writes to both its ends.
extern "C" __global__ void leak(Heap heap, u64 threads, u64 bytes) {
  if (u64(blockIdx.x) * blockDim.x + threadIdx.x >= threads) return;
  if (char* block = static_cast<char*>(heap.malloc(bytes))) block[0] = block[bytes - 1] = 1;
}

// Each thread doubles a block up to `bytes`, and leaks it unless its first byte was lost.
extern "C" __global__ void double_up(Heap heap, u64 threads, u64 bytes) {
  if (u64(blockIdx.x) * blockDim.x + threadIdx.x >= threads) return;
  char* block = nullptr;
  for (u64 size = 16; size <= bytes; size *= 2) {
    if (!(block = static_cast<char*>(heap.realloc(block, size)))) return;
    block[size == 16 ? 0 : size - 1] = 7;
  }
  if (block[0] != 7) heap.free(block);
}

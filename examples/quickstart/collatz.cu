#include <cuda_allocator.cuh>

// Each thread stores the path of its number down to 1, whose length nobody knows in advance. It then
// replaces the number with the path's middle element, or with 0 if the heap ran out.
extern "C" __global__ void middle_of_path(cuda_allocator::Heap heap, unsigned long long* numbers, unsigned n) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  unsigned length = 0, capacity = 4;
  auto* path = static_cast<unsigned long long*>(heap.malloc(capacity * 8));
  for (unsigned long long x = numbers[i]; path; x = x % 2 ? 3 * x + 1 : x / 2) {
    if (length == capacity) {
      void* grown = heap.realloc(path, (capacity *= 2) * 8);
      if (!grown) heap.free(path);
      if (!(path = static_cast<unsigned long long*>(grown))) break;
    }
    path[length++] = x;
    if (x == 1) break;
  }
  numbers[i] = path ? path[length / 2] : 0;
  heap.free(path);
}

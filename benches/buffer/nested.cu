#include <cuda_allocator.cuh>

using cuda_allocator::Slice;
using u64 = unsigned long long;

struct Item {
  unsigned sum;
  Slice<unsigned> values;
};

extern "C" __global__ void add_up(Slice<Item> items) {
  for (auto i : cuda_allocator::grid_stride(items.size())) {
    unsigned sum = 0;
    for (unsigned& value : items[i].values) sum += ++value;
    items[i].sum = sum;
  }
}

extern "C" __global__ void touch_each(u64* const* objects, u64 count) {
  for (auto i : cuda_allocator::grid_stride(count)) ++*objects[i];
}

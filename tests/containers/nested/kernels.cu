#include <cuda_allocator.cuh>

using cuda_allocator::grid_stride;
using cuda_allocator::Slice;
using u32 = unsigned int;
using u64 = unsigned long long;

struct Mark {
  unsigned char bytes[3];
};

struct Body {
  unsigned char tag;
  u64 total;
  Slice<u32> trail;
  unsigned short count;
  Slice<Mark> marks;
  u32 index;
};

extern "C" __global__ void step(Slice<Body> bodies) {
  for (auto i : grid_stride(bodies.size())) {
    Body& body = bodies[i];
    for (u32& x : body.trail) body.total += x += body.tag;
    for (u64 j = 0; j < body.marks.size(); ++j) body.marks[j].bytes[2] ^= body.marks[j].bytes[0];
    body.count = body.marks.size();
    body.index = i;
  }
}

extern "C" __global__ void scribble(Slice<Body> bodies) {
  auto* bytes = reinterpret_cast<unsigned char*>(bodies.data());
  for (auto i : grid_stride(bodies.size() * sizeof(Body))) bytes[i] = 0xa5;
}

// Counts the lists, the empty ones and those with a null pointer, and adds up the elements.
extern "C" __global__ void survey(Slice<const Slice<const u32>> lists, u64* figures) {
  u64 mine[4] = {};
  for (auto i : grid_stride(lists.size())) {
    mine[0] += 1;
    mine[1] += lists[i].empty();
    mine[2] += lists[i].data() == nullptr;
    for (u32 x : lists[i]) mine[3] += x;
  }
  for (int figure = 0; figure < 4; ++figure) atomicAdd(&figures[figure], mine[figure]);
}

// Every call of a `Local` at random, with all contents checked.
#include <cuda_allocator.cuh>

using u64 = unsigned long long;

struct Tally {
  u64 operations, nulls, faults;
};

__device__ bool is_painted(const unsigned char* block, unsigned bytes, unsigned char paint) {
  unsigned char differences = 0;
  for (unsigned at = 0; at < bytes; at++) differences |= block[at] ^ paint;
  return !differences;
}

extern "C" __global__ void local_calls(cuda_allocator::Heap heap, u64 estimate, unsigned octaves, Tally* tally) {
  constexpr unsigned SLOTS = 4, STEPS = 40;
  u64 state = blockIdx.x * blockDim.x + threadIdx.x;
  auto below = [&state](unsigned bound) { return unsigned((state = state * 0x5851f42d4c957f2d + 1) >> 33) % bound; };
  // Neighbouring lanes have regions of different sizes.
  cuda_allocator::Local local(heap, estimate >> below(3));
  cuda_allocator::Vector<unsigned> steps;
  unsigned char *blocks[SLOTS] = {}, paints[SLOTS] = {};
  unsigned sizes[SLOTS] = {}, nulls = 0, faults = 0;
  for (unsigned step = 0; step < STEPS; step++) {
    unsigned slot = below(SLOTS), call = below(3), bytes = below(16 << below(octaves)), alignment = 1;
    faults += !is_painted(blocks[slot], sizes[slot], paints[slot]);
    nulls += !steps.push(local, steps.size());
    if (blocks[slot] && call == 0) {
      local.free(blocks[slot]);
      blocks[slot] = nullptr, sizes[slot] = 0;
      continue;
    }
    bool zeroes = !blocks[slot] && call == 1;
    void* given = blocks[slot] || call == 0 ? local.realloc(blocks[slot], bytes)
                  : zeroes                  ? local.calloc(bytes, 1)
                                            : local.aligned_alloc(alignment <<= below(10), bytes);
    auto* block = static_cast<unsigned char*>(given);
    nulls += !block;
    if (!block) continue;
    faults += u64(block) % alignment || local.usable_size(block) < bytes;
    faults += !is_painted(block, zeroes ? bytes : min(bytes, sizes[slot]), zeroes ? 0 : paints[slot]);
    blocks[slot] = block, sizes[slot] = bytes, paints[slot] = 1 + below(255);
    memset(block, paints[slot], bytes);
  }
  for (unsigned step = 0; step < steps.size(); step++) faults += steps[step] != step;
  steps.free(local);
  for (void* block : blocks) local.free(block);
  atomicAdd(&tally->operations, STEPS);
  atomicAdd(&tally->nulls, nulls);
  atomicAdd(&tally->faults, faults);
}

// Every thread holds a block of `bytes` in each of a few `Local`s for about a millisecond, so that all the resident
// threads hold theirs at once.
extern "C" __global__ void hold_in_locals(cuda_allocator::Heap heap, u64 estimate, unsigned bytes, Tally* tally) {
  cuda_allocator::Local locals[] = {{heap, estimate}, {heap, estimate}, {heap, estimate}};
  void* blocks[3];
  for (unsigned at = 0; at < 3; at++) blocks[at] = locals[at].malloc(bytes);
  for (unsigned pause = 0; pause < 100; pause++) __nanosleep(10000);
  for (unsigned at = 0; at < 3; at++) {
    if (!blocks[at]) atomicAdd(&tally->nulls, 1);
    locals[at].free(blocks[at]);
  }
  atomicAdd(&tally->operations, 1);
}

// Counts the threads whose `Local` has a region: its first cell is then a 64th of the estimate, and not 16 bytes.
extern "C" __global__ void count_regions(cuda_allocator::Heap heap, Tally* tally) {
  cuda_allocator::Local local(heap, 4096);
  void* block = local.malloc(16);
  if (local.usable_size(block) == 64) atomicAdd(&tally->operations, 1);
  local.free(block);
}

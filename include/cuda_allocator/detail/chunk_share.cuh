// How much a thread may take in chunks, and when that is worth its cost.
#pragma once

#include "cuda_allocator/detail/chunk_layout.cuh"
#include "cuda_allocator/detail/estimate.cuh"

namespace cuda_allocator {
namespace detail {

// Each class takes whole pages, which a smaller heap would miss.
constexpr u32 LEAST_PAGES_FOR_CHUNKS = 256;

// A kernel that allocates has from 64 to 128 registers, so a multiprocessor runs 16 to 32 of its warps. A larger grid
// runs in waves, and its threads are likely to be short-lived.
CUDA_ALLOCATOR_FN bool runs_in_waves(Region region) {
  return resident_warps(region) == region.multiprocessors * MULTIPROCESSOR_WARPS;
}

// Whether the grid fills the GPU once, as one for a grid-stride loop does. Its threads are likely to take many items.
CUDA_ALLOCATOR_FN bool fills_the_gpu_once(Region region) {
  return resident_warps(region) >= region.multiprocessors * 16 && !runs_in_waves(region);
}

// A thread's share of a fifth of the heap, or 0.
CUDA_ALLOCATOR_FN u32 chunk_share(Region region) {
  // One surviving block can keep 2 KiB from other uses. With smaller shares, those could be over a tenth of the heap.
  constexpr u32 LEAST_SHARE = 4096;
  if (region.pages < LEAST_PAGES_FOR_CHUNKS) return 0;
  u32 warps = runs_in_waves(region) ? region.multiprocessors * 24 : resident_warps(region);
  u32 share = region.pages * (PAGE_BYTES / 5 / WARP_LANES) / larger(smaller(warps, region.multiprocessors * 32), 1u);
  return share < LEAST_SHARE ? 0 : share;
}

// A thread takes its share in this order, which is that of the chunks' use to most programs.
CUDA_ALLOCATOR_FN ChunkClass class_in_share(u32 step) { return {02100010u >> 3 * step & 7}; }

// Every wave pays for its shares again, so there they are short.
CUDA_ALLOCATOR_FN u32 steps_in_share(Region region) { return runs_in_waves(region) ? 3 : 7; }

}  // namespace detail
}  // namespace cuda_allocator

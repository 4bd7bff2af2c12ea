// malloc, realloc and free for CUDA kernels, and the kernel's side of the cuda-allocator crate.
// Compiles with NVRTC and nvcc as C++17, for compute capability 7.0 and up.
#pragma once

#include "cuda_allocator/grid.cuh"
#include "cuda_allocator/hash_map.cuh"
#include "cuda_allocator/heap.cuh"
#include "cuda_allocator/list.cuh"
#include "cuda_allocator/local.cuh"
#include "cuda_allocator/scratch.cuh"
#include "cuda_allocator/slice.cuh"
#include "cuda_allocator/subtotals.cuh"
#include "cuda_allocator/table.cuh"
#include "cuda_allocator/vector.cuh"

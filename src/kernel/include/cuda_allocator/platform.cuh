// What differs between NVRTC, nvcc and plain C++. NVRTC has no standard headers.
#pragma once

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#error "cuda_allocator.cuh needs compute capability 7.0 or later"
#endif

// A cold function stays out of line, so that each call of malloc or free adds little code.
#if defined(__CUDACC__)
#define CUDA_ALLOCATOR_FN __device__ __forceinline__
#ifndef CUDA_ALLOCATOR_COLD
#define CUDA_ALLOCATOR_COLD CUDA_ALLOCATOR_FN
#endif
#else
#include <cstring>
#define CUDA_ALLOCATOR_FN inline
#define CUDA_ALLOCATOR_COLD inline
#endif

namespace cuda_allocator {
namespace detail {

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;
using size_t = decltype(sizeof 0);

}  // namespace detail
}  // namespace cuda_allocator
#ifndef TUNE_PAUSE
#define TUNE_PAUSE 64
#endif
#ifndef TUNE_PLENTY
#define TUNE_PLENTY 3
#endif
#ifndef TUNE_ACQUIRE
#define TUNE_ACQUIRE acquire
#endif
#ifndef TUNE_REOPEN
#define TUNE_REOPEN 3
#endif
#ifndef TUNE_WAYS
#define TUNE_WAYS 0
#endif
#ifndef TUNE_OWN
#define TUNE_OWN 128
#endif
#ifndef TUNE_NEIGHBOUR
#define TUNE_NEIGHBOUR 0
#endif

// Gives an unchanged program's kernels the heap, for their `malloc`, `free`, `new` and `delete`:
//
//   nvcc -Iinclude -include cuda_allocator/drop_in.cuh main.cu
//
// Each `.cu` unit gets those functions, and a *link*: a device variable that says where the heap is. Each runtime call
// that launches a kernel is renamed to a *hook*, which first makes the context's heap and *connects* the units to it.
// A C or C++ unit gets the renaming and nothing else.
#pragma once

#if !defined(__GNUC__) || !defined(__ELF__) || (defined(__CUDACC__) && !defined(__NVCC__))
#error "cuda_allocator/drop_in.cuh needs nvcc, with GCC or clang on Linux"
#endif

// The program's warning flags are meant for its own code.
#pragma GCC system_header

#if defined(__CUDACC__)
#if __cplusplus < 201703L || CUDART_VERSION < 12000
#error "cuda_allocator/drop_in.cuh needs C++17 and CUDA 12, or later"
#endif

// Virtual functions that call each other are common in such programs, and count as recursion.
#if !defined(CUDA_ALLOCATOR_INLINE)
#define CUDA_ALLOCATOR_INLINE
#endif

#include "cuda_allocator/detail/drop_in_unit.cuh"
#if !defined(__CUDA_ARCH__)
#include "cuda_allocator/detail/drop_in_hooks.hpp"
#endif

#else
// These need no declarations, so a unit that has nothing to do with CUDA sees no new name.
#pragma redefine_extname cudaDeviceGetLimit cuda_allocator_cudaDeviceGetLimit
#pragma redefine_extname cudaDeviceSetLimit cuda_allocator_cudaDeviceSetLimit
#pragma redefine_extname cudaGetFuncBySymbol cuda_allocator_cudaGetFuncBySymbol
#pragma redefine_extname cudaGetKernel cuda_allocator_cudaGetKernel
#pragma redefine_extname cudaGraphAddKernelNode cuda_allocator_cudaGraphAddKernelNode
#pragma redefine_extname cudaGraphLaunch cuda_allocator_cudaGraphLaunch
#pragma redefine_extname cudaGraphLaunch_ptsz cuda_allocator_cudaGraphLaunch_ptsz
#pragma redefine_extname cudaLaunchCooperativeKernel cuda_allocator_cudaLaunchCooperativeKernel
#pragma redefine_extname cudaLaunchCooperativeKernel_ptsz cuda_allocator_cudaLaunchCooperativeKernel_ptsz
#pragma redefine_extname cudaLaunchKernel cuda_allocator_cudaLaunchKernel
#pragma redefine_extname cudaLaunchKernel_ptsz cuda_allocator_cudaLaunchKernel_ptsz
#pragma redefine_extname cudaLaunchKernelExC cuda_allocator_cudaLaunchKernelExC
#pragma redefine_extname cudaLaunchKernelExC_ptsz cuda_allocator_cudaLaunchKernelExC_ptsz
#endif

// What the units of the test program share. None of them knows of the heap. The variable CASE names the case to run.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#define CHECK(condition) \
  ((condition) ? (void)0 : (std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), std::exit(2)))
#define OK(call) require_success(call, __FILE__, __LINE__)

#define CASE(name)                                   \
  static void name();                                \
  static const bool is_##name = choose(#name, name); \
  static void name()

constexpr size_t MIB = 1 << 20;

// Makes `run` the case that `main` runs, if CASE has its name.
bool choose(const char* name, void (*run)());

inline void require_success(cudaError_t status, const char* file, int line) {
  if (status == cudaSuccess) return;
  std::fprintf(stderr, "%s:%d: %s\n", file, line, cudaGetErrorName(status));
  std::exit(2);
}

// A slot on the device for each thread of a grid. A kernel puts a block in each, which holds the thread's index.
struct Slots {
  static constexpr unsigned BLOCKS = 8, THREADS = 128;

  unsigned** slots = nullptr;
  void* arguments[1] = {&slots};

  Slots() { OK(cudaMalloc(reinterpret_cast<void**>(&slots), BLOCKS * THREADS * sizeof *slots)); }
};

// The rest is in library.cu.

// The kernel that fills the slots, for units with no kernels.
const void* filling_kernel();

// Waits for the device, checks each slot's block and frees it.
void check_and_free(const Slots& slots);

// Whether a kernel can allocate `bytes` in one block.
bool fits(size_t bytes);

inline size_t free_memory() {
  size_t bytes = 0, total = 0;
  OK(cudaMemGetInfo(&bytes, &total));
  return bytes;
}

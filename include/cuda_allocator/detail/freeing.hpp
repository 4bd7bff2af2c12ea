// Frees the memory of `host.hpp`'s heaps once the device's kernels have ended, and leaves graph captures alone.
#pragma once

#include <mutex>
#include <utility>
#include <vector>

#include "cuda_allocator/detail/runtime_calls.hpp"

namespace cuda_allocator {
namespace detail {

// The deleter of a heap's memory.
struct FreeWhenIdle {
  int device;
  // It waits for the device's kernels as `cudaFree` does, which unlike `cudaDeviceSynchronize` ends no capture.
  cudaError_t (*wait_and_free)(void* memory);

  void operator()(void* memory) const noexcept {
    free_earlier_heaps();
    free_now_or_later(memory);
  }

  static void free_earlier_heaps() noexcept;

 private:
  void free_now_or_later(void* memory) const noexcept;
};

// The memory of heaps that a capture kept the runtime from freeing. It is never destroyed, because a heap can be a
// static too.
struct Unfreed {
  std::mutex lock;
  std::vector<std::pair<FreeWhenIdle, void*>> heaps;

  CUDA_ALLOCATOR_PER_LIBRARY static Unfreed& list() {
    static Unfreed& only = *new Unfreed;
    return only;
  }
};

inline void FreeWhenIdle::free_now_or_later(void* memory) const noexcept try {
  DeviceGuard current(device);
  const cudaError_t status = wait_and_free(memory);
  if (status >= cudaErrorStreamCaptureUnsupported && status <= cudaErrorStreamCaptureWrongThread) {
    std::lock_guard<std::mutex> guard(Unfreed::list().lock);
    Unfreed::list().heaps.emplace_back(*this, memory);
  }
  require(status, "freeing a kernel heap");
} catch (const std::exception&) {
  // The memory is listed, or has ended with its context.
}

inline void FreeWhenIdle::free_earlier_heaps() noexcept {
  std::unique_lock<std::mutex> guard(Unfreed::list().lock);
  const auto heaps = std::exchange(Unfreed::list().heaps, {});
  guard.unlock();
  for (const auto& [deleter, memory] : heaps) deleter.free_now_or_later(memory);
}

}  // namespace detail
}  // namespace cuda_allocator

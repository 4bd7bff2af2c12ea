// Makes a heap in a C++ program that has no Rust. It needs C++17 and the CUDA runtime, and launches no kernel.
#pragma once

// A host compiler would warn of the kernels' `#pragma unroll`, and GCC 12 has no narrower way to stop that.
#if defined(__GNUC__) && !defined(__CUDACC__)
#pragma GCC system_header
#endif

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstring>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "cuda_allocator/detail/format.hpp"
#include "cuda_allocator/heap.cuh"

namespace cuda_allocator {

// What `KernelHeap` throws. The text gives the cause.
class Error : public std::runtime_error {
 public:
  Error(cudaError_t code, const std::string& cause) : std::runtime_error(cause), code_(code) {}

  // The runtime's error, `cudaErrorInvalidValue` for a bad size, or `cudaErrorIllegalState` for a damaged heap.
  cudaError_t code() const noexcept { return code_; }

 private:
  cudaError_t code_;
};

namespace detail {

inline void require(cudaError_t status, const std::string& action) {
  if (status == cudaSuccess) return;
  // The exception tells of it. Left set, it would be blamed on the program's next launch.
  cudaGetLastError();
  throw Error(status, action + " failed: " + cudaGetErrorString(status));
}

// Makes a device the thread's current one for a while. If it is already, the thread's context is left alone. It also
// allows the calls that a graph capture on any thread would forbid, such as `cudaFree`, and which would end it.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) {
    require(cudaGetDevice(&before_), "finding the device");
    has_switched_ = before_ != device;
    if (has_switched_) require(cudaSetDevice(device), "switching to the heap's device");
    cudaThreadExchangeStreamCaptureMode(&capture_mode_);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    cudaThreadExchangeStreamCaptureMode(&capture_mode_);
    if (has_switched_) cudaSetDevice(before_);
  }

 private:
  int before_;
  bool has_switched_;
  cudaStreamCaptureMode capture_mode_ = cudaStreamCaptureModeRelaxed;
};

// The memory of heaps that a capture kept the runtime from freeing, each with its device. It is never destroyed,
// because a heap can be a static too.
struct Unfreed {
  std::mutex lock;
  std::vector<std::pair<int, void*>> heaps;

  static Unfreed& list() {
    static Unfreed& only = *new Unfreed;
    return only;
  }
};

// `cudaFree` waits for the device's kernels, and unlike `cudaDeviceSynchronize` it leaves captures alone.
inline void free_now_or_later(int device, void* memory) noexcept try {
  DeviceGuard current(device);
  const cudaError_t status = cudaFree(memory);
  if (status >= cudaErrorStreamCaptureUnsupported && status <= cudaErrorStreamCaptureWrongThread) {
    std::lock_guard<std::mutex> guard(Unfreed::list().lock);
    Unfreed::list().heaps.emplace_back(device, memory);
  }
  require(status, "freeing a kernel heap");
} catch (const std::exception&) {
  // The memory is listed, or has ended with its context.
}

inline void free_earlier_heaps() noexcept {
  std::unique_lock<std::mutex> guard(Unfreed::list().lock);
  const auto heaps = std::exchange(Unfreed::list().heaps, {});
  guard.unlock();
  for (const auto& [device, memory] : heaps) free_now_or_later(device, memory);
}

struct FreeWhenIdle {
  int device;

  void operator()(void* memory) const noexcept {
    free_earlier_heaps();
    free_now_or_later(device, memory);
  }
};

}  // namespace detail

// Owns a heap on the device that was current when it was made. Pass it to a kernel that takes a `Heap`.
//
//   cuda_allocator::KernelHeap heap(256 << 20);
//   simulate<<<blocks, threads>>>(heap);
//   if (heap.failures() > 0) std::puts("the heap was too small");
//
// It can be moved, after which the source may only be assigned to or destroyed. The destructor waits for the
// device. Only `reset` and `failures` disturb a graph capture: CUDA ends it, and they throw. A call from a thread
// whose current device is another one switches there and back with `cudaSetDevice`.
class KernelHeap {
 public:
  // An empty heap of `bytes`, from 1 MiB to 512 GiB, of which about 1.1% is metadata. It is ready when this
  // returns.
  explicit KernelHeap(std::size_t bytes) : size_(bytes) {
    using namespace detail;
    if (bytes < SMALLEST_HEAP || bytes > LARGEST_HEAP) {
      throw Error(cudaErrorInvalidValue,
                  "a kernel heap of " + std::to_string(bytes) + " bytes is not possible; choose 1 MiB to 512 GiB");
    }
    int device = 0, multiprocessors = 0;
    require(cudaGetDevice(&device), "finding the device");
    DeviceGuard current(device);
    free_earlier_heaps();
    require(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device), "asking the device");
    void* memory = nullptr;
    require(cudaMalloc(&memory, padded(bytes)), "allocating a kernel heap of " + std::to_string(bytes) + " bytes");
    memory_ = {memory, FreeWhenIdle{device}};
    region_ = region_in(memory, bytes, multiprocessors);
    format();
  }

  // What kernels take. It is valid for as long as this heap is.
  Heap handle() const noexcept {
    Heap heap;
    std::memcpy(static_cast<void*>(&heap), &region_, sizeof heap);
    return heap;
  }
  operator Heap() const noexcept { return handle(); }

  std::size_t size() const noexcept { return size_; }

  // Waits for the device, frees every block at once, zeroes the counters, and so mends a damaged heap.
  void reset() {
    detail::DeviceGuard current(device());
    detail::require(cudaDeviceSynchronize(), "waiting for a kernel heap");
    format();
  }

  // Waits for the device, and gives the number of calls that gave null since the heap was made or reset. It throws
  // if one did so because of damage, which more memory would not mend.
  unsigned long long failures() const {
    detail::DeviceGuard current(device());
    detail::require(cudaDeviceSynchronize(), "waiting for a kernel heap");
    return failures_on(nullptr);
  }

  // As `failures`, but it waits only for `stream`, which is of the heap's device and does not capture a graph.
  unsigned long long failures_on(cudaStream_t stream) const {
    using namespace detail;
    DeviceGuard current(device());
    // A captured copy would write to this function's stack at every replay.
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    require(cudaStreamIsCapturing(stream, &capture), "waiting for a kernel heap");
    if (capture != cudaStreamCaptureStatusNone) require(cudaErrorStreamCaptureUnsupported, "waiting for a kernel heap");

    Control copy;
    require(cudaMemcpyAsync(&copy, control_address(region_), sizeof copy, cudaMemcpyDeviceToHost, stream),
            "reading a kernel heap");
    require(cudaStreamSynchronize(stream), "waiting for a kernel heap");
    if (copy.damaged_page.value) {
      throw Error(cudaErrorIllegalState,
                  "the heap's metadata is damaged at page " + std::to_string(copy.damaged_page.value - 1) +
                      "; look for a double free with CUDA_ALLOCATOR_CHECKED, and `reset` the heap");
    }
    return copy.failures.value;
  }

 private:
  int device() const { return memory_.get_deleter().device; }

  void format() {
    const std::string action = "formatting a kernel heap";
    const detail::SideStream stream;
    detail::require(stream.status(), action);
    detail::require(detail::format(region_, stream), action);
  }

  // First, so that `&heap` serves in the arguments of `cudaLaunchKernel`.
  detail::Region region_;
  std::unique_ptr<void, detail::FreeWhenIdle> memory_{nullptr, {0}};
  std::size_t size_;
};

}  // namespace cuda_allocator

// The size of a heap that grows while kernels run.
//
// Its handle never changes, so that graphs and linked modules can keep one. The handle has a nominal size, from which
// the classes, the rows and the threads' shares follow, and so a call that finds a slab loads nothing more than in
// a fixed heap. Only code that deals in pages asks what the heap has now.
#pragma once

#include "cuda_allocator/detail/growth.cuh"
#include "cuda_allocator/detail/layout.cuh"

namespace cuda_allocator {
namespace detail {

// What the host publishes of such a heap. The crate's `growing/supplier.rs` writes it, or `supplier.hpp`.
//
//    31      19      18      17       0
//   +----------+------------+----------+
//   |  grants  | HAS_PLENTY |  groups  |
//   +----------+------------+----------+
struct Extent {
  static constexpr u32 HAS_PLENTY = 1 << 18;

  u32 published;  // 0 in a fixed heap

  // Without an acquire, only addresses that follow from the result are sure to lead to formatted metadata.
  template <Order order = acquire>
  static CUDA_ALLOCATOR_FN Extent of(Region region) {
    return region.grows ? loaded<order>(region) : Extent{0};
  }

  template <Order order>
  static CUDA_ALLOCATOR_FN Extent loaded(Region region) {
    return {opaque(GrowthStatus{load<order>(&region.control()->growth.status)}.published())};
  }

  CUDA_ALLOCATOR_FN u32 groups() const { return published % HAS_PLENTY; }

  // Whether the host had as much again to give when it last answered, and half of the nominal size.
  CUDA_ALLOCATOR_FN bool has_plenty() const { return published & HAS_PLENTY; }

  // The heap as a fixed one of this size. It serves for pages and sets, but not for hints and classes.
  CUDA_ALLOCATOR_FN Region applied_to(Region region) const {
    if (region.grows) region.pages = groups() * GROUP_PAGES;
    region.grows = false;
    return region;
  }
};

// For the common paths, where this load is under way together with others.
CUDA_ALLOCATOR_FN Region present(Region region) { return Extent::of<deferred>(region).applied_to(region); }

// A thread that waits for another does not lose patience while that one may be waiting for the host.
CUDA_ALLOCATOR_FN bool is_growing(Region region) {
  return region.grows && opaque(is_awaiting_host(&region.control()->growth));
}

}  // namespace detail
}  // namespace cuda_allocator

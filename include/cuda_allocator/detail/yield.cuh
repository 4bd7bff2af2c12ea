// Keeping a warp together. ptxas puts a `YIELD` wherever a thread might be waiting for another. After one, or after a
// `pause`, the lanes that did not call the heap go on alone, often for the rest of the kernel, which then takes up to
// three times as long. So the heap yields only where it does wait, and says so with `yield`.
//
// These are the other places where ptxas 13.0 yields. None of the remedies changes a result, so another compiler can
// only lose the speed. `tests/heap/convergence.rs` counts the `YIELD`s that are left.
//
//   An atomic or a strong load                                   Remedy
//   that a call can follow                                       only leaves have atomics
//   in no loop of a function that is called in one               `without_yield`
//   in a function whose name sorts before that of one with calls the leaves' names
//   in a loop that such a result, or a clock, leads into or ends `opaque`
//   in a loop with no count that can end in its middle           a counted loop, or `do`
#pragma once

#include "cuda_allocator/detail/atomics.cuh"
#include "cuda_allocator/detail/compiler.cuh"

namespace cuda_allocator {
namespace detail {

#if defined(__CUDACC__)
// `value`, by way of local memory, through which ptxas does not follow it.
template <class T>
CUDA_ALLOCATOR_FN T opaque(T value) {
  T places[2];
  places[0] = value;
  return places[unknown_zero()];
}

// True, though ptxas cannot tell. It is cheaper to read than `unknown_zero`.
CUDA_ALLOCATOR_FN bool unknown_true() {
  u32 multiprocessors;
  asm volatile("mov.u32 %0, %%nsmid;" : "=r"(multiprocessors));
  return multiprocessors;
}

// `body(kept, arguments...)`, in what ptxas takes for a loop. A second round would have other arguments, so that it
// neither keeps these in registers nor works out ahead what follows from them.
template <auto body, class Kept, class... Arguments>
CUDA_ALLOCATOR_FN auto without_yield(Kept kept, Arguments... arguments) {
#pragma unroll 1
  for (;; ((arguments = {}), ...)) {
    auto result = body(kept, arguments...);
    if (unknown_true()) return result;
  }
}

// Lets the warp's other lanes run, by what looks like a wait for `word` to change.
CUDA_ALLOCATOR_FN void yield(const u64* word) {
#pragma unroll 1
  while (load<relaxed>(word) & unknown_zero()) {
  }
}
#else
template <class T>
T opaque(T value) {
  return value;
}

template <auto body, class... Arguments>
auto without_yield(Arguments... arguments) {
  return body(arguments...);
}

inline void yield(const u64*) {}
#endif

// A word whose atomics give their results `opaque`. The common paths, on which no loop follows, take `word` itself.
template <class Word>
struct Opaque {
  Word* word;

  CUDA_ALLOCATOR_FN operator Word*() const { return word; }
};

#define CUDA_ALLOCATOR_OPAQUE(function)                                        \
  template <Order order, class Word, class... Operands>                        \
  CUDA_ALLOCATOR_FN auto function(Opaque<Word> target, Operands... operands) { \
    return opaque(function<order>(target.word, operands...));                  \
  }
CUDA_ALLOCATOR_OPAQUE(load)
CUDA_ALLOCATOR_OPAQUE(replace)
CUDA_ALLOCATOR_OPAQUE(exchange)
CUDA_ALLOCATOR_OPAQUE(fetch_add)
CUDA_ALLOCATOR_OPAQUE(fetch_and)
CUDA_ALLOCATOR_OPAQUE(fetch_or)
#undef CUDA_ALLOCATOR_OPAQUE

// Only C linkage gives a name that sorts last. With -rdc the units would then share one copy, whatever their limits on
// registers.
#if defined(__CUDACC__) && !defined(__CUDACC_RDC__)
#define CUDA_ALLOCATOR_SORTS_LAST extern "C" __device__ __noinline__ inline
#else
#define CUDA_ALLOCATOR_SORTS_LAST CUDA_ALLOCATOR_OUTLINED
#endif

// Defines `name_out_of_line`, which calls a copy of `name` that is a leaf: a function that has atomics and no calls.
#define CUDA_ALLOCATOR_LEAF(Result, name, parameters, arguments)             \
  CUDA_ALLOCATOR_SORTS_LAST Result zz_cuda_allocator_##name parameters {     \
    return without_yield<static_cast<Result(*) parameters>(name)> arguments; \
  }                                                                          \
  CUDA_ALLOCATOR_FN Result name##_out_of_line parameters { return zz_cuda_allocator_##name arguments; }

}  // namespace detail
}  // namespace cuda_allocator

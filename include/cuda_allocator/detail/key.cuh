// A table compares keys as bytes. So that floats compare as numbers, each float in a key is first made canonical: -0
// becomes 0, and every NaN the positive quiet one with no payload. `key.rs` in both Rust crates gives the same bytes.
//
// C++17 cannot list a struct's members. But `Key{a, b, c}` fills nested structs and arrays in order, and converts each
// argument to the type of the member that it meets. So arguments that convert to anything visit every member.
#pragma once

#include "cuda_allocator/detail/platform.cuh"

#if !defined(__CUDACC__)
#include <cstring>
#endif

struct __half;
struct __nv_bfloat16;

namespace cuda_allocator {
namespace detail {
namespace keys {

// It works on bits, so that flags such as `--use_fast_math` change no key.
template <class Bits, u32 MANTISSA_BITS>
struct FloatFormat {
  static constexpr bool is_float = true;

  static CUDA_ALLOCATOR_FN void canonicalize(char* bytes) {
    constexpr Bits MAGNITUDE_MASK = Bits(~Bits(0)) >> 1,
                   INFINITY_BITS = MAGNITUDE_MASK >> MANTISSA_BITS << MANTISSA_BITS;
    Bits bits;
    memcpy(&bits, bytes, sizeof bits);
    if ((bits & MAGNITUDE_MASK) == 0) bits = 0;
    if ((bits & MAGNITUDE_MASK) > INFINITY_BITS) bits = INFINITY_BITS | Bits(1) << (MANTISSA_BITS - 1);
    memcpy(bytes, &bits, sizeof bits);
  }
};

template <class T>
struct Format {
  static constexpr bool is_float = false;
};
template <>
struct Format<double> : FloatFormat<u64, 52> {};
template <>
struct Format<float> : FloatFormat<u32, 23> {};
template <>
struct Format<__half> : FloatFormat<unsigned short, 10> {};
template <>
struct Format<__nv_bfloat16> : FloatFormat<unsigned short, 7> {};

template <bool condition>
struct Require {};
template <>
struct Require<true> {
  using Met = int;
};

// A leaf is a member that braces do not look into.
template <class T>
using IfLeaf = typename Require<Format<T>::is_float || !__is_aggregate(T) || __is_union(T)>::Met;

// Stands for any leaf.
struct AnyLeaf {
  template <class T, IfLeaf<T> = 0>
  CUDA_ALLOCATOR_FN operator T() const;
};

// Stands for any leaf but a float.
struct NoFloat {
  template <class T, IfLeaf<T> = 0, typename Require<!Format<T>::is_float>::Met = 0>
  CUDA_ALLOCATOR_FN operator T() const;
  template <class T, typename Require<Format<T>::is_float>::Met = 0>
  CUDA_ALLOCATOR_FN operator T() const = delete;
};

// Adds up the bytes of the leaves that can be compared.
struct Measuring {
  size_t& bytes;

  template <class T, IfLeaf<T> = 0>
  CUDA_ALLOCATOR_FN constexpr operator T() const {
    if (Format<T>::is_float || __has_unique_object_representations(T)) bytes += sizeof(T);
    return T{};
  }
};

// Makes the leaf at `next` canonical, and moves on.
struct Canonicalizing {
  char*& next;

  template <class T, IfLeaf<T> = 0>
  CUDA_ALLOCATOR_FN operator T() const {
    if constexpr (Format<T>::is_float) Format<T>::canonicalize(next);
    next += sizeof(T);
    return T{};
  }
};

// A pack of that many numbers. It is built by doubling, since a key can have a thousand leaves.
template <u32... leaves>
struct Pack {
  template <u32... more>
  using Doubled = Pack<leaves..., leaves..., more...>;
};
template <u32 count, bool is_odd = count % 2>
struct PackOf {
  using Type = typename PackOf<count / 2>::Type::template Doubled<>;
};
template <u32 count>
struct PackOf<count, true> {
  using Type = typename PackOf<count / 2>::Type::template Doubled<0>;
};
template <>
struct PackOf<0> {
  using Type = Pack<>;
};

// With this around it, a key that is itself a leaf needs no case of its own.
template <class K>
struct Wrapped {
  K key;
};

template <u32, class Leaf>
CUDA_ALLOCATOR_FN constexpr Leaf repeated(Leaf leaf) {
  return leaf;
}

#if defined(__clang__)
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wmissing-braces"
#endif
template <class K, class Leaf, u32... leaves>
CUDA_ALLOCATOR_FN constexpr auto visit(Leaf leaf, Pack<leaves...>)
    -> decltype(void(Wrapped<K>{repeated<leaves>(leaf)...})) {
  (void)Wrapped<K>{repeated<leaves>(leaf)...};
}
#if defined(__clang__)
#pragma clang diagnostic pop
#endif

template <class T>
CUDA_ALLOCATOR_FN T declared();

// Whether a key can be made of that many such leaves.
template <class K, class Leaf, u32 count, class = void>
constexpr bool takes = false;
template <class K, class Leaf, u32 count>
constexpr bool takes<K, Leaf, count, decltype(keys::visit<K>(declared<Leaf>(), typename PackOf<count>::Type{}))> = true;

template <class K, u32 least = 0, u32 most = sizeof(K)>
CUDA_ALLOCATOR_FN constexpr u32 count_leaves() {
  constexpr u32 middle = (least + most + 1) / 2;
  if constexpr (least == most) return least;
  else if constexpr (takes<K, AnyLeaf, middle>) return count_leaves<K, middle, most>();
  else return count_leaves<K, least, middle - 1>();
}

template <class K>
using Leaves = typename PackOf<count_leaves<K>()>::Type;

template <class K>
constexpr bool has_floats = count_leaves<K>() > 0 && !takes<K, NoFloat, count_leaves<K>()>;

// Whether equal keys have equal bytes once they are canonical.
template <class K>
CUDA_ALLOCATOR_FN constexpr bool is_comparable() {
  if constexpr (has_floats<K>) {
    size_t bytes = 0;
    keys::visit<K>(Measuring{bytes}, Leaves<K>{});
    return bytes == sizeof(K) && __is_trivially_copyable(K);
  } else {
    return __has_unique_object_representations(K);
  }
}

// A comparable key has no padding, so each leaf starts where the one before it ends.
template <class K>
CUDA_ALLOCATOR_FN void canonicalize(void* key) {
  if constexpr (has_floats<K>) {
    char* next = static_cast<char*>(key);
    keys::visit<K>(Canonicalizing{next}, Leaves<K>{});
  }
}

}  // namespace keys
}  // namespace detail
}  // namespace cuda_allocator

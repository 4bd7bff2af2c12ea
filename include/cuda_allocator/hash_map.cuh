// Look-ups in a DeviceHashMap: hashbrown's table, probed as it lies.
//
//   [padding][entry n-1] ... [entry 0][n control bytes][one group more]
//
// A control byte is empty, deleted, or the top seven bits of its entry's hash. A probe reads a group
// of them from `hash & mask`, and moves on by 1, 2, 3, ... groups until one has an empty byte.
#pragma once

#include "cuda_allocator/detail/hash.cuh"

namespace cuda_allocator {
namespace detail {
namespace hash_map {

// Laid out as `TableView` in Rust.
struct View {
  u8* control;  // aligned to a word at least
  u64 mask;     // n - 1
  u64 seed;
  u64 len;
  u32 stride, key_offset, value_offset, group_bytes;
};
static_assert(sizeof(View) == 48, "Rust passes 48 bytes");

// Control bytes are scanned a word at a time. A set of them is a word of their top bits.
constexpr u32 word_bytes = 8;
constexpr u64 low_bits = 0x0101010101010101;
constexpr u64 top_bits = 0x8080808080808080;
constexpr u32 tag_shift = 57;

// The key's bits, extended with zeros whatever its sign.
template <class K>
CUDA_ALLOCATOR_FN u64 bits_of(K key) {
  return static_cast<u64>(key) & (~u64{0} >> (64 - 8 * sizeof(K)));
}

// Holds every byte that equals the tag, and perhaps other full ones.
CUDA_ALLOCATOR_FN u64 candidates(u64 word, u64 tag) {
  const u64 difference = word ^ (tag * low_bits);
  return (difference - low_bits) & ~difference & top_bits;
}

// Empty is 0xFF and deleted 0x80; no other byte has its top bit set.
CUDA_ALLOCATOR_FN u64 empties(u64 word) { return word & (word << 1) & top_bits; }

CUDA_ALLOCATOR_FN u32 first_byte(u64 set) {
#if defined(__CUDACC__)
  return (__ffsll(static_cast<long long>(set)) - 1) / 8;
#else
  return __builtin_ctzll(set) / 8;
#endif
}

// The control bytes from `position` on. A GPU cannot load a word that is not aligned.
CUDA_ALLOCATOR_FN u64 load_word(const View& table, u64 position) {
  const u64* words = reinterpret_cast<const u64*>(table.control) + position / word_bytes;
  const u32 shift = position % word_bytes * 8;
  return (words[0] >> shift) | (words[1] << 1 << (63 - shift));
}

template <class K>
CUDA_ALLOCATOR_FN u8* entry_if_it_has(const View& table, u64 bucket, K key) {
  u8* entry = table.control - (bucket + 1) * table.stride;
  return *reinterpret_cast<const K*>(entry + table.key_offset) == key ? entry : nullptr;
}

// For a table of fewer buckets than a word has bytes, where `load_word` would pass the end.
template <class K>
CUDA_ALLOCATOR_FN u8* scan(const View& table, K key, u64 tag) {
  for (u64 bucket = 0; bucket <= table.mask; ++bucket) {
    if (table.control[bucket] != tag) continue;
    if (u8* entry = entry_if_it_has(table, bucket, key)) return entry;
  }
  return nullptr;
}

template <class K>
CUDA_ALLOCATOR_FN u8* find_entry(const View& table, K key) {
  if (table.len == 0) return nullptr;
  const u64 hash = hashing::mix(table.seed ^ bits_of(key));
  const u64 tag = hash >> tag_shift;
  if (table.mask < word_bytes - 1) return scan(table, key, tag);

  u64 group = hash & table.mask;
  for (u64 step = table.group_bytes;; step += table.group_bytes) {
    bool seen_empty = false;
    for (u32 offset = 0; offset < table.group_bytes; offset += word_bytes) {
      const u64 position = group + offset;
      const u64 word = load_word(table, position);
      for (u64 set = candidates(word, tag); set; set &= set - 1) {
        if (u8* entry = entry_if_it_has(table, (position + first_byte(set)) & table.mask, key)) return entry;
      }
      seen_empty |= empties(word) != 0;
    }
    if (seen_empty || step > table.mask) return nullptr;
    group = (group + step) & table.mask;
  }
}

}  // namespace hash_map
}  // namespace detail

// The kernel parameter for an `OnDevice<DeviceHashMap<K, V, _>>`. K is the integer type of the same
// width as the Rust key, and V has the layout of the Rust value; make it const to only read.
// Kernels may write values. To insert or remove, they need a `Table`.
template <class K, class V>
class HashMap {
  static_assert(sizeof(K) <= 8 && K(1) / K(2) == K(0), "keys are integers of up to 64 bits");

 public:
  // The key's value, or null if the map lacks the key.
  CUDA_ALLOCATOR_FN V* find(K key) const {
    detail::u8* entry = detail::hash_map::find_entry(table_, key);
    return entry ? reinterpret_cast<V*>(entry + table_.value_offset) : nullptr;
  }

  CUDA_ALLOCATOR_FN bool contains(K key) const { return detail::hash_map::find_entry(table_, key) != nullptr; }

  // The number of entries.
  CUDA_ALLOCATOR_FN unsigned long long size() const { return table_.len; }

 private:
  detail::hash_map::View table_;
};

}  // namespace cuda_allocator

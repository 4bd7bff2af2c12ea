// A table in ordinary memory, and a check of all its buckets.
#pragma once

#include <array>
#include <cuda_allocator/table.cuh>
#include <map>
#include <vector>

#include "test_heap.h"

using cuda_allocator::Insertion;
using namespace cuda_allocator::detail::buckets;

template <size_t N>
using Words = std::array<u64, N>;

template <class K, class V>
class TestTable {
  using Image = Entry<K, sizeof(V)>;

 public:
  // The number of buckets is prime, or one.
  TestTable(u32 buckets, u64 seed) {
    size_t bytes = sizeof(Reports) + size_t(buckets) * shape.bucket_words() * WORD_BYTES;
    REQUIRE(posix_memalign(&memory_, alignof(Reports), bytes) == 0);
    std::memset(memory_, 0, bytes);
    view = {reinterpret_cast<u64*>(static_cast<Reports*>(memory_) + 1), seed, buckets};
  }
  TestTable(const TestTable&) = delete;
  ~TestTable() { std::free(memory_); }

  template <class Table = cuda_allocator::Table<K, V>>
  Table table() const {
    Table table;
    std::memcpy(static_cast<void*>(&table), &view, sizeof table);
    return table;
  }

  u64 failures() const { return view.reports()->failures.value; }
  u64* bucket(u32 index) const { return view.words + size_t(index) * shape.bucket_words(); }
  Probe probe(K key) const { return Probe::of(view, shape, Image(key).words); }

  // Checks every invariant that holds when no thread is in the table, and gives its entries.
  std::map<K, V> validate() const {
    std::map<K, V> entries;
    std::vector<u64> passes(view.buckets);
    for (u32 index = 0; index < view.buckets; index++) {
      Tags tags = {*bucket(index)};
      REQUIRE(!tags.is_locked(shape));
      for (u32 slot = 0; slot < shape.slots(); slot++) {
        K key;
        V* value = table().at_slot(u64(index) * shape.slots() + slot, key);
        if (!value) {
          REQUIRE(!shape.is_narrow() || !(bucket(index)[HEADER_WORDS + slot * shape.words] & shape.key_mask(0)));
          continue;
        }
        REQUIRE(entries.emplace(key, *value).second && table().find(key) == value);
        for (Probe at = probe(key); at.bucket != index; REQUIRE(at.advance(view))) {
          passes[at.bucket] += 1ull << at.passes_shift();
        }
      }
    }
    for (u32 index = 0; index < view.buckets; index++) REQUIRE(bucket(index)[1] == passes[index]);
    REQUIRE(!view.reports()->stuck.value);
    return entries;
  }

  const Shape shape = Image::shape();
  View view;

 private:
  void* memory_;
};

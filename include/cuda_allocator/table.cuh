// A hash table and a set that any number of threads change at once.
#pragma once

#include "cuda_allocator/detail/buckets.cuh"
#include "cuda_allocator/detail/key.cuh"

namespace cuda_allocator {
namespace detail {
namespace buckets {

// An entry's words, put together in registers.
template <class K, u32 VALUE_BYTES>
struct Entry {
  static_assert(keys::is_comparable<K>(),
                "a key has no padding, and its floats lie in plain structs or arrays, not in a union or in a class "
                "with constructors");
  static_assert(sizeof(K) + VALUE_BYTES <= MOST_ENTRY_BYTES, "a key and its value have at most 1,024 bytes");

  static constexpr u32 WORDS_IN_KEY = (sizeof(K) + WORD_BYTES - 1) / WORD_BYTES;

  u64 words[(sizeof(K) + VALUE_BYTES + UNIT_BYTES) / WORD_BYTES + 1] = {};

  static CUDA_ALLOCATOR_FN Shape shape() { return Shape::of(sizeof(K), VALUE_BYTES); }
  static CUDA_ALLOCATOR_FN char* value_in(u64* entry) {
    return entry ? reinterpret_cast<char*>(entry) + shape().value_offset : nullptr;
  }

  static CUDA_ALLOCATOR_FN void read_key(const u64* entry, K& key) {
    u64 plain[WORDS_IN_KEY];
    for (u32 word = 0; word < shape().key_words(); word++) plain[word] = entry[word];
    plain[0] ^= shape().disguise();
    memcpy(static_cast<void*>(&key), plain, sizeof(K));
  }

  CUDA_ALLOCATOR_FN explicit Entry(K key) {
    memcpy(words, &key, sizeof(K));
    keys::canonicalize<K>(words);
    words[0] ^= shape().disguise();
  }

  template <class V>
  CUDA_ALLOCATOR_FN Entry(K key, V value) : Entry(key) {
    memcpy(value_in(words), &value, VALUE_BYTES);
  }
};

}  // namespace buckets
}  // namespace detail

// The kernel parameter for an `OnDevice<KernelTable<K, V, _>>`, whose K and V have the sizes of these. Copy it freely.
//
// In an arena it grows as keys are inserted, and every copy stays valid. No entry moves meanwhile.
//
// Floats in a key compare as numbers, so 0 and -0 are one key. All NaNs are one key too.
//
// Every method works from any number of threads, in divergent code. Like `atomicAdd`, they order no other memory:
// to publish what a value points to, call `__threadfence` before inserting it and after finding it.
template <class K, class V>
class Table {
  static_assert(__is_trivially_copyable(V), "values are moved as bytes");
  static_assert(alignof(V) <= detail::UNIT_BYTES, "values are aligned to at most 16 bytes");
  using Entry = detail::buckets::Entry<K, sizeof(V)>;

 public:
  // Adds the key with this value, unless it is present or there is no room.
  CUDA_ALLOCATOR_FN Insertion insert(K key, V value) const {
    return buckets().insert(Entry(key, value).words).outcome();
  }

  // The key's value, or null. Change it with atomics if other threads can.
  //
  // The pointer is the key's until the key is erased, or the host calls `clear` or `reserve`. It may then at once be
  // another key's. That goes for a key which another thread has erased before, too, until this one has synchronised
  // with that thread, or has itself inserted or erased the key. So where others may erase the key, use `get`.
  CUDA_ALLOCATOR_FN V* find(K key) const { return value_in(buckets().find(Entry(key).words)); }

  // `find`, after adding the key with the value `initial` if it is absent. Null means that there was no room.
  [[nodiscard]] CUDA_ALLOCATOR_FN V* find_or_insert(K key, V initial = V()) const {
    return value_in(buckets().insert(Entry(key, initial).words, true).entry);
  }

  CUDA_ALLOCATOR_FN bool contains(K key) const { return buckets().read(Entry(key).words, nullptr); }

  // Copies the key's value, if it is present. It is that key's even while other threads erase it.
  CUDA_ALLOCATOR_FN bool get(K key, V& value) const {
    Entry wanted(key), copy(key);
    if (!buckets().read(wanted.words, copy.words)) return false;
    memcpy(static_cast<void*>(&value), Entry::value_in(copy.words), sizeof(V));
    return true;
  }

  // True for the one call that removes the key.
  CUDA_ALLOCATOR_FN bool erase(K key) const { return buckets().erase(Entry(key).words); }

  // For a kernel that visits every entry, while no thread inserts, and each erases only keys that it has visited: the
  // number of slots, and the value and the key in one of them, or null if it is empty.
  CUDA_ALLOCATOR_FN unsigned long long slots() const { return buckets().slots(); }
  CUDA_ALLOCATOR_FN V* at_slot(unsigned long long slot, K& key) const {
    detail::u64* entry = buckets().entry_in(slot);
    if (entry) Entry::read_key(entry, key);
    return value_in(entry);
  }

 private:
  CUDA_ALLOCATOR_FN detail::buckets::Buckets buckets() const { return {view_, Entry::shape()}; }
  static CUDA_ALLOCATOR_FN V* value_in(detail::u64* entry) { return reinterpret_cast<V*>(Entry::value_in(entry)); }

  detail::buckets::View view_;
};

// The kernel parameter for an `OnDevice<KernelSet<K, _>>`: a `Table` with no values.
template <class K>
class Set {
  using Entry = detail::buckets::Entry<K, 0>;

 public:
  CUDA_ALLOCATOR_FN Insertion insert(K key) const { return buckets().insert(Entry(key).words).outcome(); }
  CUDA_ALLOCATOR_FN bool contains(K key) const { return buckets().read(Entry(key).words, nullptr); }
  CUDA_ALLOCATOR_FN bool erase(K key) const { return buckets().erase(Entry(key).words); }

  CUDA_ALLOCATOR_FN unsigned long long slots() const { return buckets().slots(); }
  CUDA_ALLOCATOR_FN bool at_slot(unsigned long long slot, K& key) const {
    detail::u64* entry = buckets().entry_in(slot);
    if (entry) Entry::read_key(entry, key);
    return entry;
  }

 private:
  CUDA_ALLOCATOR_FN detail::buckets::Buckets buckets() const { return {view_, Entry::shape()}; }

  detail::buckets::View view_;
};

}  // namespace cuda_allocator

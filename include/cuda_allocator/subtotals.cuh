// A thread block's own totals for the keys of a table, for kernels in which many rows have the same key.
#pragma once

#include "cuda_allocator/table.cuh"

#if defined(__CUDACC__)
namespace cuda_allocator {

// Atomics on one address queue up. So a block adds to its first keys in shared memory, and to the table once at its end.
//
//   __shared__ Subtotals<Key, unsigned, 2048> subtotals;
//   auto add = [](unsigned* total, unsigned amount) { atomicAdd(total, amount); };
//   subtotals.start();
//   for (auto i : grid_stride(count)) subtotals.add(table, keys[i], 1, add);
//   subtotals.finish(table, add);
//
// Every thread of the block calls `start` and later `finish`, each at the same place, as for `__syncthreads`. The block
// may then start again.
//
// Have about twice as many cells as there are common keys. Their number is rounded down to a multiple of four. Each
// takes a key rounded up to 8 bytes, a value and four bytes, of a block's 48 KiB.
template <class K, class V, unsigned CELL_COUNT>
class Subtotals {
  using u32 = detail::u32;
  using Entry = detail::buckets::Entry<K, 0>;

 public:
  CUDA_ALLOCATOR_FN void start() {
    for (u32 cell = thread(); cell < USED_CELLS; cell += threads()) tags_[cell] = EMPTY_CELL;
    __syncthreads();
  }

  // Has `combine(V* total, V amount)` add the amount, atomically, to the key's subtotal or to its value in the table.
  // An absent key is inserted with the value `initial`. False if the table has no room for it, and then the amount is
  // added nowhere. `total` can lie in shared memory or in global memory.
  template <class Combine>
  CUDA_ALLOCATOR_FN bool add(Table<K, V> table, K key, V amount, Combine combine, V initial = V()) {
    u32 lanes = detail::active_lanes();
    bool is_added = add_alone(table, key, amount, combine, initial);
    // Lanes that part in the table's loops would take all their later rows apart. They merge only if they wait at one
    // instruction, and ptxas 13.0 gives them one only if the caller's loop has no second wait.
    detail::converge(lanes);
    return is_added;
  }

  // Adds each subtotal to the table. When it returns in any thread, the table has all that the block has added.
  template <class Combine>
  CUDA_ALLOCATOR_FN void finish(Table<K, V> table, Combine combine) {
    __syncthreads();
    for (u32 cell = thread(); cell < USED_CELLS; cell += threads()) {
      if (tags_[cell] == EMPTY_CELL) continue;
      alignas(K) char bytes[sizeof(K)];  // K need have no default constructor
      K& key = *reinterpret_cast<K*>(bytes);
      Entry::read_key(key_in(cell), key);
      if (V* total = table.find(key)) combine(total, *subtotal(cell));
      tags_[cell] = EMPTY_CELL;
    }
    // The fence lets any one thread tell other blocks that this one's totals are in the table.
    __threadfence();
    __syncthreads();
  }

 private:
  // A cell's tag is one of the first two, or else its key's hash with the third. A search gives up at a busy cell, so
  // nobody waits, and no key gets two.
  static constexpr u32 EMPTY_CELL = 0, BUSY_CELL = 1, HAS_KEY = 2;
  // One load reads the tags of a group. A warp is as slow as its longest search, which is then seldom a second load.
  static constexpr u32 GROUP_CELLS = 4, GROUP_COUNT = CELL_COUNT / GROUP_CELLS, USED_CELLS = GROUP_COUNT * GROUP_CELLS;
  static constexpr u32 MOST_GROUPS_SEARCHED = 4, WORDS_IN_KEY = Entry::WORDS_IN_KEY;
  static_assert(GROUP_COUNT > 0, "there are at least four cells");

  struct Sighting {
    u32 cell, tag;
  };

  template <class Combine>
  CUDA_ALLOCATOR_FN bool add_alone(Table<K, V> table, K key, V amount, Combine& combine, V initial) {
    Entry entry(key);
    detail::u64 hash = 0;
    for (u32 word = 0; word < WORDS_IN_KEY; word++) hash = detail::hashing::mix(hash ^ entry.words[word]);
    u32 tag = u32(hash) | HAS_KEY;
    auto [cell, seen] = search(detail::buckets::Probe::scaled(hash >> 32, GROUP_COUNT), tag);
    if (seen == tag && has_key(cell, entry)) return combine(subtotal(cell), amount), true;

    // Only a key that is in the table gets a cell, so `finish` needs no room.
    V* total = table.find_or_insert(key, initial);
    if (!total) return false;
    if (seen != EMPTY_CELL || atomicCAS(&tags_[cell], EMPTY_CELL, BUSY_CELL) != EMPTY_CELL)
      return combine(total, amount), true;
    for (u32 word = 0; word < WORDS_IN_KEY; word++) key_in(cell)[word] = entry.words[word];
    memcpy(subtotal(cell), &amount, sizeof(V));
    set_tag(cell, tag);
    return true;
  }

  // The first cell from `group` on that has this tag or no key, or else the last one that it looked at.
  CUDA_ALLOCATOR_FN Sighting search(u32 group, u32 tag) const {
    auto ends_search = [tag](u32 seen) -> bool { return seen == tag || seen < HAS_KEY; };
    Sighting sighting;
#pragma unroll
    for (u32 searched = 0; searched < MOST_GROUPS_SEARCHED; searched++) {
      u32 first = group * GROUP_CELLS, tags[GROUP_CELLS];
      read_tags(first, tags);
      // Backwards and to the end, so that it needs no branch.
      sighting = {first + GROUP_CELLS - 1, tags[GROUP_CELLS - 1]};
      for (u32 place = GROUP_CELLS - 1; place--;) {
        if (ends_search(tags[place])) sighting = {first + place, tags[place]};
      }
      if (ends_search(sighting.tag)) break;
      group = group + 1 < GROUP_COUNT ? group + 1 : 0;
    }
    return sighting;
  }

  static CUDA_ALLOCATOR_FN u32 threads() { return blockDim.x * blockDim.y * blockDim.z; }
  static CUDA_ALLOCATOR_FN u32 thread() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }

  // Most keys get the first cell of a group. Those lie side by side, and so in all the banks of shared memory.
  static CUDA_ALLOCATOR_FN u32 position(u32 cell) { return cell % GROUP_CELLS * GROUP_COUNT + cell / GROUP_CELLS; }
  CUDA_ALLOCATOR_FN detail::u64* key_in(u32 cell) { return keys_[position(cell)]; }
  CUDA_ALLOCATOR_FN V* subtotal(u32 cell) { return reinterpret_cast<V*>(subtotals_[position(cell)]); }

  CUDA_ALLOCATOR_FN bool has_key(u32 cell, const Entry& entry) {
    detail::u64 difference = 0;
    for (u32 word = 0; word < WORDS_IN_KEY; word++) difference |= key_in(cell)[word] ^ entry.words[word];
    return !difference;
  }

  // Whoever sees a key's tag also sees its cell's key and first amount.
  CUDA_ALLOCATOR_FN void read_tags(u32 first, u32 (&tags)[GROUP_CELLS]) const {
    asm volatile("ld.acquire.cta.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(tags[0]), "=r"(tags[1]), "=r"(tags[2]), "=r"(tags[3])
                 : "r"(tag_address(first))
                 : "memory");
  }
  CUDA_ALLOCATOR_FN void set_tag(u32 cell, u32 tag) {
    asm volatile("st.release.cta.shared.b32 [%0], %1;" ::"r"(tag_address(cell)), "r"(tag) : "memory");
  }
  CUDA_ALLOCATOR_FN u32 tag_address(u32 cell) const { return u32(__cvta_generic_to_shared(&tags_[cell])); }

  alignas(GROUP_CELLS * sizeof(u32)) u32 tags_[USED_CELLS];
  detail::u64 keys_[USED_CELLS][WORDS_IN_KEY];
  // As bytes, since a `__shared__` variable can have no constructor.
  alignas(V) char subtotals_[USED_CELLS][sizeof(V)];
};

}  // namespace cuda_allocator
#endif

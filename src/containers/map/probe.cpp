// The header's look-up as plain C++, for tests.rs to compare with hashbrown's `get`.
#include <cstdint>

#include "cuda_allocator/grid.cuh"
#include "cuda_allocator/hash_map.cuh"

#define FIND(name, K, V) \
  extern "C" const V* name(const cuda_allocator::HashMap<K, const V>& map, K key) { return map.find(key); }

FIND(find_i8, int8_t, uint8_t)
FIND(find_i16, int16_t, uint64_t)
FIND(find_u32, uint32_t, uint32_t)
FIND(find_i64, int64_t, uint8_t)

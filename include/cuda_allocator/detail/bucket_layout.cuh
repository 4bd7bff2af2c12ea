// The memory of a `Table`. The crate's `containers/table/layout.rs` mirrors it, and tests compare the two.
//
//   | Head | bucket 0 | bucket 1 | ...                    the first level: a prime number of buckets, or one
//
//   | link | bucket 0 | bucket 1 | ...                    each level that is added as the table grows
//
//   | tags | passes | entry 0 | ... | entry 6 | padding   a bucket, in words of 64 bits
//
// Entries lie beside their tags, so that a look-up usually reads one line of memory. All zeros is an empty table.
#pragma once

#include "cuda_allocator/detail/compiler.cuh"
#include "cuda_allocator/detail/growth.cuh"
#include "cuda_allocator/detail/hash.cuh"
#include "cuda_allocator/detail/layout.cuh"

namespace cuda_allocator {
namespace detail {
namespace buckets {

constexpr u32 WORD_BYTES = 8, HEADER_WORDS = 2, LINK_WORDS = 2, MOST_ENTRY_BYTES = 1024;

// A key lies in one of this many buckets, which keeps every call short even in a full table.
constexpr u32 MOST_PROBES = 64;

// A key's first word is stored XOR this. An empty entry then reads as an odd key, and not as the popular zero.
constexpr u64 KEY_DISGUISE = 0xc3a5c85c97cb3127;

// An entry is its key, its value and zeros. It follows from the two sizes alone, since languages differ on alignments.
struct Shape {
  u32 key_bytes, value_offset, words;

  static CUDA_ALLOCATOR_FN Shape of(u32 key_bytes, u32 value_bytes) {
    u32 alignment = value_bytes ? smaller(value_bytes & -value_bytes, UNIT_BYTES) : 1;
    u32 value_offset = (key_bytes + alignment - 1) & -alignment;
    return {key_bytes, value_offset, (value_offset + value_bytes + WORD_BYTES - 1) / WORD_BYTES};
  }

  // Six entries of one word make a bucket of 64 bytes, and seven of two words one of 128.
  CUDA_ALLOCATOR_FN u32 slots() const { return words == 1 ? 6 : 7; }
  CUDA_ALLOCATOR_FN u32 bucket_words() const { return (HEADER_WORDS + slots() * words + 7) / 8 * 8; }
  CUDA_ALLOCATOR_FN u32 key_words() const { return (key_bytes + WORD_BYTES - 1) / WORD_BYTES; }

  // The bits of an entry's word that are the key's.
  CUDA_ALLOCATOR_FN u64 key_mask(u32 word) const {
    return low_bits<u64>(8 * smaller(key_bytes - word * WORD_BYTES, WORD_BYTES));
  }

  CUDA_ALLOCATOR_FN u64 disguise() const { return KEY_DISGUISE & key_mask(0); }

  // One load reads the key of a narrow entry, and one store writes all of it.
  CUDA_ALLOCATOR_FN bool is_narrow() const { return key_bytes <= WORD_BYTES && words <= 2; }
};

// A bucket's first word.
//
//    63       44      43           42       41    36         11     6 5      0
//   +-----------+-------------+------------+--------+-- ... -+--------+--------+
//   |  version  | SEALED_HOME | WORKS_AWAY | slot 6 |        | slot 1 | slot 0 |
//   +-----------+-------------+------------+--------+-- ... -+--------+--------+
//
//   slot         EMPTY_SLOT, BUSY_SLOT while a thread fills or erases it, or else the tag of its key's hash
//   WORKS_AWAY   a thread is filling or erasing a slot elsewhere, for a key whose home is here
//   SEALED_HOME  keys of this home may lie in newer levels, and their lock has moved there
//   version      how many threads have worked away, plus how many keys were erased from here; it wraps
//
// The bucket is locked while it has a busy slot or WORKS_AWAY.
struct Tags {
  static constexpr u32 SLOT_BITS = 6, EMPTY_SLOT = 0, BUSY_SLOT = 1, FIRST_TAG = 2, KEY_TAGS = 62;
  static constexpr u64 WORKS_AWAY = 1ull << 42, SEALED_HOME = 1ull << 43, NEXT_VERSION = 1ull << 44;
  static constexpr u64 LOW_BITS = 0x1041041041, TOP_BITS = LOW_BITS << (SLOT_BITS - 1);

  u64 bits;

  CUDA_ALLOCATOR_FN bool is_locked(Shape shape) const { return (bits & WORKS_AWAY) | slots_with(BUSY_SLOT, shape); }
  CUDA_ALLOCATOR_FN bool is_sealed() const { return bits & SEALED_HOME; }
  CUDA_ALLOCATOR_FN u32 version() const { return u32(bits / NEXT_VERSION); }
  CUDA_ALLOCATOR_FN bool has_key(u32 slot) const { return (bits >> slot * SLOT_BITS) % (1 << SLOT_BITS) >= FIRST_TAG; }

  // The slots that hold `tag`, as a set of their top bits.
  CUDA_ALLOCATOR_FN u64 slots_with(u32 tag, Shape shape) const {
    constexpr u64 OTHER_BITS = TOP_BITS - LOW_BITS;
    u64 difference = bits ^ tag * LOW_BITS;
    return ~(((difference & OTHER_BITS) + OTHER_BITS) | difference) & TOP_BITS &
           low_bits<u64>(shape.slots() * SLOT_BITS);
  }
  static CUDA_ALLOCATOR_FN u64 two_from(u32 slot) { return low_bits<u64>(2 * SLOT_BITS) << slot * SLOT_BITS; }
  static CUDA_ALLOCATOR_FN u32 first_of(u64 slots) { return count_ones(TOP_BITS & (slots - 1) & ~slots); }

  // What to add to the word so that a slot goes from one state to another.
  static CUDA_ALLOCATOR_FN u64 change(u32 slot, u32 from, u32 to) { return (u64(to) - from) << slot * SLOT_BITS; }
};

// A bucket's second word is eight bytes. Each counts the live keys of an eighth of all hashes that found the bucket
// full and went on, so a search can stop where its count is zero. A count that reaches this stays there.
constexpr u32 MOST_PASSES = 255;

// An array of buckets. The first level is the one that the table was made with, and each added one has the next number.
struct Level {
  u64* words;   // of bucket 0
  u32 buckets;  // fewer than 2^31
  u32 number;
};

// What comes before the first level. The host's `clear` zeroes all but `growth`.
struct Head {
  Growth growth;
  alignas(128) u64 newest[LINK_WORDS];  // zeros while that is the first level
  u64 crowded_by;                       // a level in the high half, and the last grid that found it crowded in the low
  u64 crowdings;                        // how many keys have found the newest level so
  Counter failures;
  Counter stuck;  // not zero once a thread has waited in vain for a lock
};

// The table as a kernel argument.
struct View {
  u64* words;  // of the first level
  u64 seed;
  u32 buckets;
  u32 unused = 0;

  CUDA_ALLOCATOR_FN Head* head() const { return reinterpret_cast<Head*>(words) - 1; }
  CUDA_ALLOCATOR_FN Level first() const { return {words, buckets, 0}; }
};

static_assert(sizeof(View) == 24 && sizeof(Head) == 640);

// A key's way through the buckets of a level: from its home, in steps of a length that also follows from its hash.
struct Probe {
  Level level;
  u32 bucket, position, salt, distance;

  // At the key's home in the first level.
  static CUDA_ALLOCATOR_FN Probe of(View view, Shape shape, const u64* entry) {
    u64 hash = view.seed;
    for (u32 word = 0; word < shape.key_words(); word++)
      hash = hashing::mix(hash ^ (entry[word] & shape.key_mask(word)));
    return Probe{{}, 0, u32(hash >> 32), u32(hash), 0}.home_in(view.first());
  }
  CUDA_ALLOCATOR_FN Probe home_in(Level other) const {
    return {other, scaled(position, other.buckets), position, salt, 0};
  }

  // All that follows from the salt is `recomputed`, since a register for each would cost a kernel occupancy.
  CUDA_ALLOCATOR_FN u32 tag() const { return Tags::FIRST_TAG + scaled(recomputed(salt) << 16, Tags::KEY_TAGS); }
  CUDA_ALLOCATOR_FN u32 passes_shift() const { return recomputed(salt) % 8 * 8; }
  CUDA_ALLOCATOR_FN u32 passes_in(u64 passes) const { return u32(passes >> passes_shift()) & MOST_PASSES; }

  // A narrow entry lies in this slot or the next if it can. The two share a sector, which is the unit of the GPU's cache.
  CUDA_ALLOCATOR_FN u32 preferred_slot(Shape shape) const {
    return shape.slots() % 2 + 2 * scaled(recomputed(salt) << 22, 3);
  }

  // False at the end of the way.
  CUDA_ALLOCATOR_FN bool advance() {
    bucket += step();
    if (bucket >= level.buckets) bucket -= level.buckets;
    return ++distance < smaller(level.buckets, MOST_PROBES);
  }
  // False at the home.
  CUDA_ALLOCATOR_FN bool retreat() {
    if (!distance) return false;
    bucket += (bucket < step() ? level.buckets : 0) - step();
    return distance--;
  }
  CUDA_ALLOCATOR_FN u32 step() const { return 1 + scaled(recomputed(salt), level.buckets - 1); }

  // Maps all 32 bits evenly onto the numbers below `range`.
  static CUDA_ALLOCATOR_FN u32 scaled(u32 bits, u32 range) { return u32(u64(bits) * range >> 32); }
};

}  // namespace buckets
}  // namespace detail
}  // namespace cuda_allocator

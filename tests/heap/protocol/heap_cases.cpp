// What one thread can expect of the heap.
#include <algorithm>

#include "heap_workload.h"

static void classes_cover_every_size_with_little_waste() {
  for (u32 precision = 0; precision <= FULL_PRECISION; precision++) {
    for (u32 bytes = 0; bytes <= LARGEST_CLASS_BYTES; bytes++) {
      SizeClass size = SizeClass::of_bytes({nullptr, PAGES_FOR_ALL_MEDIUM_CLASSES, 0, 1, precision}, bytes);
      REQUIRE(size.bytes() >= bytes && size.kind() >= 1 && size.kind() <= CLASSES);
      REQUIRE(SizeClass::of_kind(size.kind()).units == size.units);
      REQUIRE(size.bytes() - bytes <= std::max(UNIT_BYTES, bytes >> smaller(precision, bytes > 8192 ? 3u : 4u)));
      if (size.is_whole_pages()) continue;
      REQUIRE(size.slab_slots() >= 2 && size.slab_slots() <= PAGE_UNITS && size.slab_pages() < 16);
      REQUIRE(size.slab_slots() * size.units <= size.slab_pages() * PAGE_UNITS);
    }
  }
}

static void edge_cases_follow_the_contract() {
  TestHeap test(64, FULL_PRECISION);
  Heap heap = test.heap();
  heap.free(nullptr);
  void* empty = heap.malloc(0);
  REQUIRE(heap.usable_size(empty) == 16 && heap.usable_size(nullptr) == 0 && heap.realloc(empty, 0) == empty);
  void* block = heap.realloc(nullptr, 1000);
  stamp(block, 1000, 7);
  for (size_t huge : {test.bytes() + 1, size_t(1) << 32, size_t(1) << 48, ~size_t(0) - 15, ~size_t(0)}) {
    REQUIRE(!heap.malloc(huge) && !heap.realloc(block, huge) && !heap.calloc(huge, 1) && !heap.calloc(16, huge));
    REQUIRE(!heap.aligned_alloc(256, huge) && !heap.aligned_alloc(1 << 20, huge));
  }
  REQUIRE(!heap.calloc(size_t(1) << 32, size_t(1) << 32) && !heap.aligned_alloc(size_t(1) << 63, 1));
  REQUIRE(!heap.aligned_alloc(0, 16) && !heap.aligned_alloc(48, 16));
  REQUIRE(test.failures() == 34 && verify(block).tag == 7);
  REQUIRE(heap.usable_size(heap.realloc(block, 0)) == 16 && heap.usable_size(heap.calloc(0, ~size_t(0))) == 16);
  for (size_t alignment = 1; alignment <= 1 << 20; alignment *= 2) {
    for (size_t bytes : {0, 1, 100, 5000, 70000}) {
      void* aligned = heap.aligned_alloc(alignment, bytes);
      REQUIRE(aligned && u64(aligned) % alignment == 0 && heap.usable_size(aligned) >= bytes);
      heap.free(aligned);
    }
  }
  REQUIRE(test.validate() == 3);
}

static void realloc_stays_in_place() {
  TestHeap test(200, FULL_PRECISION);
  Heap heap = test.heap();
  void* small = heap.malloc(1030);
  REQUIRE(heap.realloc(small, 1088) == small && heap.realloc(small, 600) == small);
  void* large = heap.malloc(PAGE_BYTES);
  REQUIRE(heap.realloc(large, 150 * PAGE_BYTES) == large && heap.usable_size(large) == 150 * PAGE_BYTES);
  REQUIRE(!heap.realloc(large, 200 * PAGE_BYTES) && test.validate() == 2);
  REQUIRE(heap.realloc(large, 3 * PAGE_BYTES) == large);
  void* neighbour = heap.malloc(PAGE_BYTES);
  REQUIRE(neighbour == static_cast<char*>(large) + 3 * PAGE_BYTES);
  stamp(large, 3 * PAGE_BYTES, 9);
  void* moved = heap.realloc(large, 4 * PAGE_BYTES);
  REQUIRE(moved != large && verify(moved).tag == 9);
  // In a full heap, shrinking still succeeds.
  fill_up(heap, PAGE_BYTES);
  REQUIRE(heap.realloc(moved, 16) == moved);
}

static void an_emptied_heap_holds_as_much_as_a_new_one() {
  TestHeap test(130, FULL_PRECISION);
  for (size_t bytes : {48, 1048, 5000, 24000, 70000, 200000, 600000}) {
    TestHeap fresh(130, FULL_PRECISION);
    std::vector<void*> blocks = fill_up(test.heap(), bytes);
    REQUIRE(blocks.size() == fill_up(fresh.heap(), bytes).size() && blocks.size() * bytes > test.bytes() * 8 / 10);
    // One free makes room for exactly one block.
    test.heap().free(blocks[blocks.size() / 2]);
    REQUIRE(fill_up(test.heap(), bytes) == std::vector<void*>{blocks[blocks.size() / 2]});
    std::shuffle(blocks.begin(), blocks.end(), std::mt19937(1));
    for (void* block : blocks) test.heap().free(block);
    REQUIRE(test.validate() == 0);
  }
}

static void small_survivors_do_not_break_up_the_heap() {
  TestHeap test(1000, FULL_PRECISION);
  Heap heap = test.heap();
  for (u32 round = 1; round <= 32; round++) {
    void* large = heap.malloc(20 * round * PAGE_BYTES);
    REQUIRE(large && heap.malloc(16 * round));
    heap.free(large);
  }
  REQUIRE(heap.malloc((1000 - 32) * PAGE_BYTES));
}

// More than one word at the top of the sets. The pages are never touched.
static void a_heap_of_many_groups_finds_its_last_holes() {
  constexpr u32 PAGES = 64 * 64 * 64 + 100;
  TestHeap test(PAGES, FULL_PRECISION);
  Heap heap = test.heap();
  void* first = heap.malloc(PAGE_BYTES);
  REQUIRE(heap.malloc(size_t(PAGES - 2) * PAGE_BYTES));
  void* last = heap.malloc(PAGE_BYTES);
  REQUIRE(last && !heap.malloc(16));
  for (void* hole : {last, first}) {
    heap.free(hole);
    REQUIRE(!heap.malloc(2 * PAGE_BYTES) && heap.malloc(4096) == hole && fill_up(heap, 4096).size() == 15);
  }
}

static void a_copy_from_before_growth_stays_correct() {
  TestHeap test(10, FULL_PRECISION, 1, 100);
  Heap old = test.heap();
  test.grow(100);
  void* beyond = test.heap().malloc(4096);
  size_t blocks = fill_up(old, PAGE_BYTES).size();
  REQUIRE(blocks == 10 && fill_up(old, 4096).size() == 15);
  test.heap().free(beyond);
  REQUIRE(fill_up(test.heap(), PAGE_BYTES).size() == 89 && test.validate() == 114);
}

static void a_copy_from_before_growth_resizes_a_block_longer_than_itself() {
  TestHeap test(10, FULL_PRECISION, 1, 100);
  Heap old = test.heap();
  test.grow(100);
  void* block = test.heap().malloc(50 * PAGE_BYTES);
  REQUIRE(!old.realloc(block, 60 * PAGE_BYTES) && old.usable_size(block) == 50 * PAGE_BYTES);
  REQUIRE(old.realloc(block, 40 * PAGE_BYTES) == block && old.usable_size(block) == 40 * PAGE_BYTES);
}

static void a_vector_reports_failure_and_keeps_its_elements() {
  TestHeap test(15, 0);
  cuda_allocator::Vector<u32> vector;
  while (vector.push(test.heap(), vector.size())) continue;
  REQUIRE(vector.size() == 8 * PAGE_BYTES / 4 && test.failures() == 1);
  for (u32 i = 0; i < vector.size(); i++) REQUIRE(vector[i] == i);
  vector.truncate(2);
  REQUIRE(vector.end() - vector.begin() == 2);
  vector.free(test.heap());
  REQUIRE(vector.empty() && test.validate() == 0);
}

int main() {
  classes_cover_every_size_with_little_waste();
  edge_cases_follow_the_contract();
  realloc_stays_in_place();
  an_emptied_heap_holds_as_much_as_a_new_one();
  small_survivors_do_not_break_up_the_heap();
  a_heap_of_many_groups_finds_its_last_holes();
  a_copy_from_before_growth_stays_correct();
  a_copy_from_before_growth_resizes_a_block_longer_than_itself();
  a_vector_reports_failure_and_keeps_its_elements();
}

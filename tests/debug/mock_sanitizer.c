// Stands in for compute-sanitizer's side of NVTX. It keeps the heaps and blocks that it is told of, and aborts at a call
// that the real one would refuse. The structs are laid out as in `nvToolsExtMem.h`.
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "sanitizer: %s\n", #condition), abort()))

enum { MOST = 1 << 20 };

typedef struct {
  size_t len;
  uint64_t address;
} Bytes;

typedef struct {
  uint16_t compatibility, size;
  uint32_t type;
} Head;

typedef struct {
  size_t count, element_size;
  const void* elements;
} Batch;

typedef struct {
  size_t count;
  Bytes all[MOST];
} Set;

static Set heaps, blocks;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static Bytes* overlapping(Set* set, Bytes bytes) {
  for (Bytes* it = set->all; it < set->all + set->count; it++) {
    if (it->address < bytes.address + bytes.len && bytes.address < it->address + it->len) return it;
  }
  return NULL;
}

static Bytes* starting_at(Set* set, uint64_t address) {
  Bytes* found = overlapping(set, (Bytes){1, address});
  REQUIRE(found && found->address == address);
  return found;
}

static const Bytes* heap_around(Bytes block) {
  const Bytes* heap = overlapping(&heaps, block);
  REQUIRE(heap && heap->address <= block.address && block.address + block.len <= heap->address + heap->len);
  return heap;
}

static const void* only_element(Head head, size_t size, Batch batch, size_t element_size) {
  REQUIRE(head.compatibility == 0x0102 && head.size == size && head.type == 1);
  REQUIRE(batch.count == 1 && batch.element_size == element_size);
  return batch.elements;
}

typedef struct {
  Head head;
  uint32_t usage, type;
  size_t bytes_size;
  const Bytes* bytes;
  uint64_t category_and_name[2];
} NewHeap;

// A heap's handle is its address.
static uint64_t register_heap(void* domain, const NewHeap* heap) {
  pthread_mutex_lock(&lock);
  REQUIRE(heap->head.size == sizeof *heap && heap->usage == 1 && heap->type == 1 && heap->bytes_size == sizeof(Bytes));
  REQUIRE(!overlapping(&heaps, *heap->bytes) && heaps.count < MOST);
  heaps.all[heaps.count++] = *heap->bytes;
  pthread_mutex_unlock(&lock);
  return heap->bytes->address;
}

static void unregister_heap(void* domain, uint64_t handle) {
  pthread_mutex_lock(&lock);
  Bytes* heap = starting_at(&heaps, handle);
  for (Bytes* block; (block = overlapping(&blocks, *heap));) *block = blocks.all[--blocks.count];
  *heap = heaps.all[--heaps.count];
  pthread_mutex_unlock(&lock);
}

typedef struct {
  Head head;
  uint64_t heap;
  Batch batch;
  void* handles_out;
} NewRegions;

static void register_regions(void* domain, const NewRegions* regions) {
  pthread_mutex_lock(&lock);
  const Bytes* block = only_element(regions->head, sizeof *regions, regions->batch, sizeof(Bytes));
  REQUIRE(block->len && heap_around(*block)->address == regions->heap);
  REQUIRE(!overlapping(&blocks, *block) && blocks.count < MOST);
  blocks.all[blocks.count++] = *block;
  pthread_mutex_unlock(&lock);
}

typedef struct {
  Head head;
  Batch batch;
} KnownRegions;

static void mark_initialized(void* domain, void* stream, uint8_t is_per_thread, const KnownRegions* regions) {
  pthread_mutex_lock(&lock);
  const Bytes* written = only_element(regions->head, sizeof *regions, regions->batch, sizeof(Bytes));
  REQUIRE(written->len && written->len <= starting_at(&blocks, written->address)->len);
  pthread_mutex_unlock(&lock);
}

static void unregister_regions(void* domain, const KnownRegions* regions) {
  pthread_mutex_lock(&lock);
  const uint64_t* address = only_element(regions->head, sizeof *regions, regions->batch, sizeof *address);
  Bytes* block = starting_at(&blocks, *address);
  *block = blocks.all[--blocks.count];
  pthread_mutex_unlock(&lock);
}

typedef struct {
  uint16_t version, size, module, compatibility;
  size_t segment_count;
  struct {
    size_t id, slot_count;
    void** slots;
  }* segments;
  void *export_function, *extension_info;
} ModuleInfo;

int InitializeInjectionNvtxExtension(ModuleInfo* info) {
  REQUIRE(info->version == 3 && info->size == sizeof *info && info->module == 1 && info->segments->slot_count > 16);
  void** slots = info->segments->slots;
  slots[0] = register_heap, slots[1] = unregister_heap;
  slots[3] = register_regions, slots[5] = unregister_regions, slots[16] = mark_initialized;
  return 1;
}

// How many bytes from `address` on a kernel may touch.
size_t mock_accessible(uint64_t address) {
  const Bytes* block = overlapping(&blocks, (Bytes){1, address});
  return block ? block->address + block->len - address : 0;
}

size_t mock_blocks(void) { return blocks.count; }
size_t mock_heaps(void) { return heaps.count; }

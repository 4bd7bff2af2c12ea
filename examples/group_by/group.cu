// SELECT store, product, day, COUNT(*), SUM(cents) FROM sales GROUP BY store, product, day
#include <cuda_allocator.cuh>

// main.rs has the same three types.
struct Group {
  unsigned store, product, day;
};

struct Sale {
  Group group;
  unsigned cents;
};

struct Totals {
  unsigned long long sales, cents;
};

// A row that finds the table full keeps its mark in `is_left`, so a later launch can go on with just those.
extern "C" __global__ void aggregate(cuda_allocator::Table<Group, Totals> groups, const Sale* sales, bool* is_left,
                                     unsigned long long rows) {
  for (auto row : cuda_allocator::grid_stride(rows)) {
    if (!is_left[row]) continue;
    Totals* totals = groups.find_or_insert(sales[row].group);
    if (!totals) continue;
    atomicAdd(&totals->sales, 1);
    atomicAdd(&totals->cents, sales[row].cents);
    is_left[row] = false;
  }
}

using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 batch = 32, row_len = 16384;

struct Job {
  u32 first_slot;
  u32 position;
  u32 token;
};

struct Jobs {
  Job of[batch];
};

// A block for each job. It appends a row to the job's cache, and draws the next token from all the rows.
extern "C" __global__ void step(u32* const* pages, u32 rows_per_page, Jobs jobs, u32* tokens) {
  const Job job = jobs.of[blockIdx.x];
  const auto row = [&](u32 at) { return pages[job.first_slot + at / rows_per_page] + at % rows_per_page * row_len; };
  __shared__ u32 total;
  if (threadIdx.x == 0) total = 0;
  u32* appended = row(job.position);
  for (u32 i = threadIdx.x; i < row_len; i += blockDim.x) appended[i] = job.token;
  __syncthreads();
  u32 sum = 0;
  for (u32 at = threadIdx.x; at <= job.position; at += blockDim.x) sum += row(at)[job.token % row_len];
  atomicAdd(&total, sum);
  __syncthreads();
  if (threadIdx.x == 0) tokens[blockIdx.x] = (total ^ (total >> 15)) * 2654435761u + 1;
}

extern "C" __global__ void increment(u32* xs, u64 n) {
  for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) xs[i] += 1;
}

extern "C" __global__ void busy(u64 nanoseconds) {
  u64 start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  while (now - start < nanoseconds);
}

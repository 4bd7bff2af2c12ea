// Each warp sums its lanes' numbers, which pass through blocks from `malloc` first. Every way but BARRIERS relies on
// the lanes running in step.
extern "C" __global__ void warp_sums(unsigned long long* numbers, unsigned n) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x, lane = threadIdx.x % 32;
  auto* block = static_cast<unsigned long long*>(malloc(8 + i % 7 * 100));
  if (block) *block = numbers[i];
  unsigned long long number = block ? *block : 0;
  free(block);

  __shared__ unsigned long long tile[1024];
#if defined(VOLATILE)
  volatile unsigned long long* own = tile + threadIdx.x;
#elif defined(GLOBAL)
  unsigned long long* own = numbers + i;
#else
  unsigned long long* own = tile + threadIdx.x;
#endif
  *own = number;
#ifdef BARRIERS
  __syncthreads();
  for (unsigned other = 1; lane == 0 && other < 32; other++) number += own[other];
  numbers[i] = number;
#else
  for (unsigned step = 16; step > 0; step /= 2) {
    if (lane < step) *own += own[step];
  }
  numbers[i] = *own;
#endif
}

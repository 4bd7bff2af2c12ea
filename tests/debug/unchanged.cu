// The kernels of `kernels.cu` that plant bugs in a heap, for `link`. They take the heap only to have the same parameters.
struct Unused {
  unsigned long long words[3];
};

#define FOR_EACH_INDEX \
  for (unsigned long long index = blockIdx.x * blockDim.x + threadIdx.x; index < len; index += gridDim.x * blockDim.x)

extern "C" __global__ void take_blocks(Unused, char** blocks, unsigned long long len, unsigned bytes) {
  FOR_EACH_INDEX blocks[index] = new char[bytes]();
}

extern "C" __global__ void free_blocks(Unused, char** blocks, unsigned long long len, unsigned) {
  FOR_EACH_INDEX delete[] blocks[index];
}

extern "C" __global__ void write_byte(Unused, char** blocks, unsigned long long len, unsigned offset) {
  FOR_EACH_INDEX blocks[index][offset] = 1;
}

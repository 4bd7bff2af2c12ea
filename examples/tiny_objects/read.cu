// Copies the byte that each pointer names.
extern "C" __global__ void read_each(const unsigned char* const* objects, unsigned char* out, unsigned count) {
  unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) out[index] = *objects[index];
}

// Adds a block's voxels to `totals[scan]`. The voxels are whole numbers, so the order does not matter.
extern "C" __global__ void sum_voxels(const double* voxels, unsigned count, double* totals, unsigned scan) {
  double sum = 0;
  for (unsigned index = blockIdx.x * blockDim.x + threadIdx.x; index < count; index += gridDim.x * blockDim.x) {
    sum += voxels[index];
  }
  atomicAdd(&totals[scan], sum);
}

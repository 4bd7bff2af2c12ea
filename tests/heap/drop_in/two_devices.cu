// A program for fake_runtime.cpp, which prints the heap that each launch would have had.
#include <thread>

static __global__ void allocate(int** block) { *block = new int; }

static void launch_on(int device) {
  cudaSetDevice(device);
  allocate<<<1, 1>>>(nullptr);
}

int main() {
  cudaSetDevice(1);
  cudaDeviceSetLimit(cudaLimitMallocHeapSize, 32 << 20);
  for (int device : {1, 0, 1, 0}) launch_on(device);
  std::thread(launch_on, 1).join();
  cudaSetDevice(1);
  cudaDeviceReset();
  for (int device : {1, 0}) launch_on(device);
}

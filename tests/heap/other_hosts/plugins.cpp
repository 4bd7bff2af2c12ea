// Two shared libraries with heaps of their own, of which one is closed. With PLUGIN this is such a library.
#if defined(PLUGIN)
#include <cuda_allocator/host.hpp>

extern "C" bool grows() { return cuda_allocator::KernelHeap::growing().handle().malloc(8 << 20); }
#else
#include <dlfcn.h>

#include "fake_cuda.h"

static bool grows(void* library) { return reinterpret_cast<bool (*)()>(dlsym(library, "grows"))(); }

int main() {
  void *kept = dlopen("./kept.so", RTLD_NOW), *closed = dlopen("./closed.so", RTLD_NOW);
  REQUIRE(kept && closed && grows(closed) && grows(kept));
  REQUIRE(dlclose(closed) == 0 && !dlopen("./closed.so", RTLD_NOW | RTLD_NOLOAD));
  REQUIRE(grows(kept));
  std::puts("passed");
}
#endif

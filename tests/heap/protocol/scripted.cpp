// Random scripts, as the fuzzer runs them: on the heap, with ON_GROWTH on one that grows, or with ON_LISTS on lists.
// Usage: scripted FIRST_SEED SEEDS
#if defined(ON_LISTS)
#include "list_script.h"
using list_script::run;
#elif defined(ON_GROWTH)
#include "heap_growth_script.h"
using heap_growth_script::run;
#else
#include "heap_script.h"
using heap_script::run;
#endif

#include "seeds.h"

int main(int argc, char** argv) {
  Seeds(argc, argv).each([](u32 seed) {
    std::vector<u8> bytes = random_script(seed);
    run(bytes.data(), bytes.size());
  });
}

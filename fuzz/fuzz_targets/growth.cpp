#include "heap_growth_script.h"

extern "C" void run_growth_script(const u8* bytes, size_t length) { heap_growth_script::run(bytes, length); }

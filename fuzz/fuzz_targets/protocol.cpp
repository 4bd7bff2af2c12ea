#include "script.h"

extern "C" void run_protocol_script(const u8* bytes, size_t length) { script::run(bytes, length); }

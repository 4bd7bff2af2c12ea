// An NVRTC of version MAJOR.MINOR that compiles nothing. The source is a number, which is the status that compiling it
// returns. For any other source, the status is the version.
#include <stdlib.h>

int nvrtcVersion(int* major, int* minor) { return *major = MAJOR, *minor = MINOR, 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = 1, 0; }
int nvrtcGetSupportedArchs(int* architectures) { return *architectures = 90, 0; }
int nvrtcCreateProgram(long* program, const char* source) { return *program = atol(source), 0; }
int nvrtcCompileProgram(long program) { return program ? (int)program : 1000 * MAJOR + 10 * MINOR; }
int nvrtcDestroyProgram(long* program) { return 0; }

#define EMPTY_OUTPUT(name)                                              \
  int name##Size(long program, size_t* bytes) { return *bytes = 0, 0; } \
  int name(long program, char* output) { return 0; }
EMPTY_OUTPUT(nvrtcGetProgramLog)
EMPTY_OUTPUT(nvrtcGetCUBIN)
EMPTY_OUTPUT(nvrtcGetPTX)

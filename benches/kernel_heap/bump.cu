// The workloads on a baseline that never frees.
#define BUMP
#include "baselines.cuh"
#include "irregular.cuh"

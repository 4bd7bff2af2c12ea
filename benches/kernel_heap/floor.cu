// The workloads on a baseline that never frees.
#define FLOOR
#include "baselines.cuh"
#include "irregular.cuh"

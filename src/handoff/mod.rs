//! Moving collections between the CPU and the GPU.

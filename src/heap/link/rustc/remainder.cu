// The exact remainder of floats, which `remainder.rs` adds to PTX from rustc. `.ci/ptx` turns this into the PTX that
// the crate embeds.

// Long division with digits of `radix`, a power of two below which the type holds every integer. Each step is exact:
// its digit is right or one too large, and the fused multiply-add gives a difference that the type can hold.
template <class Float>
static __device__ __forceinline__ Float exact_remainder(Float x, Float y, Float radix) {
  Float rest = fabs(x), divisor = fabs(y);
  if (rest < divisor) return x;
  if (!isfinite(x) || !(divisor > 0)) return __int_as_float(0x7fc00000);

  Float step = divisor;
#pragma unroll 1
  while (step * radix <= rest) step *= radix;
#pragma unroll 1
  for (;; step *= 1 / radix) {
    rest = fma(-trunc(rest / step), step, rest);
    if (rest < 0) rest += step;
    if (step == divisor) return copysign(rest, x);
  }
}

// Nothing here calls them, so the compiler must be told to keep them.
#define CALL extern "C" __device__ __attribute__((used))

CALL float __cuda_allocator_remainder_f32(float x, float y) { return exact_remainder(x, y, 0x1p23f); }

CALL double __cuda_allocator_remainder_f64(double x, double y) { return exact_remainder(x, y, 0x1p52); }

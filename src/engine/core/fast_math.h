// Functions that are one instruction on a GPU, and within 2 ulp there.
#pragma once

#include <cmath>

#include "engine/core/anywhere.h"

namespace ddp {

constexpr float kLog2e = 1.442695041F;

// Results below 2^-126 may be zero.
DDP_INLINE float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

// 1 / sqrt(x), for x of at least 2^-126.
DDP_INLINE float fast_rsqrt(float x) {
#ifdef __CUDA_ARCH__
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / sqrtf(x);
#endif
}

}  // namespace ddp

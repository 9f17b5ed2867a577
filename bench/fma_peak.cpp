// Prints the most fp32 FLOP/s that this core reaches: fused multiply-adds on registers alone.
#include <algorithm>
#include <cstdio>

#include "engine/core/stopwatch.h"

#define HWY_DISABLED_TARGETS (~(HWY_AVX2 | HWY_AVX3 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bench/fma_peak.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

double measure_flops() {
  // Independent sums, enough to keep every FMA unit busy.
  constexpr int kSums = HWY_ARCH_X86 ? 12 : 24;
  constexpr int kTurns = 1 << 21;
  const hn::ScalableTag<float> floats;
  volatile float opaque = 0.5F;  // so that the compiler can neither merge nor drop the sums
  const auto half = hn::Set(floats, opaque);
  hn::Vec<decltype(floats)> sums[kSums];
  for (auto& sum : sums) sum = hn::Set(floats, opaque);

  const Stopwatch stopwatch;
  for (int turn = 0; turn < kTurns; ++turn) {
#pragma GCC unroll 32
    for (auto& sum : sums) sum = hn::MulAdd(sum, half, half);
  }
  for (const auto& sum : sums) opaque = hn::GetLane(sum);
  return 2.0 * kTurns * kSums * static_cast<double>(hn::Lanes(floats)) / stopwatch.seconds();
}

}  // namespace ddp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp {

HWY_EXPORT(measure_flops);

double peak_flops() {
  double best = 0;
  for (int i = 0; i < 30; ++i) best = std::max(best, HWY_DYNAMIC_DISPATCH(measure_flops)());
  return best;
}

}  // namespace ddp

int main() { std::printf("%g\n", ddp::peak_flops()); }
#endif

#include "cuda/loops.cuh"
#include "ops/elementwise.h"

namespace ddp::cuda {
namespace {

struct alignas(8) FourBf16 {
  Bf16 values[4];
};

// To the nearest, and on a tie to the even one. A NaN stays one.
struct Narrow {
  const float* from;
  Bf16* to;

  __device__ void operator()(int i) const {
    const Four wide = four(from + i);
    FourBf16 halves{};
    for (int k = 0; k < 4; ++k) {
      const uint32_t bits = __float_as_uint(wide[k]);
      halves.values[k] = isnan(wide[k]) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
    *reinterpret_cast<FourBf16*>(to + i) = halves;
  }
};

struct Widen {
  const Bf16* from;
  float* to;
  bool keep;

  __device__ void operator()(int i) const {
    const FourBf16 halves = *reinterpret_cast<const FourBf16*>(from + i);
    Four wide = keep ? four(to + i) : Four{};
    for (int k = 0; k < 4; ++k) wide[k] += __uint_as_float(uint32_t{halves.values[k]} << 16);
    four(to + i) = wide;
  }
};

__global__ void probe_kernel() {}

}  // namespace

void narrow(cudaStream_t stream, const float* from, size_t count, Bf16* to) {
  for_each(stream, static_cast<ptrdiff_t>(count), 4, Narrow{from, to});
}

void widen(cudaStream_t stream, const Bf16* from, size_t count, bool keep, float* to) {
  for_each(stream, static_cast<ptrdiff_t>(count), 4, Widen{from, to, keep});
}

void add(cudaStream_t stream, Tensor term, Tensor sum) {
  GpuLoops{stream, nullptr}.elements(sum, Add{sum, term, sum});
}

cudaError_t probe(cudaStream_t stream) { return try_launch(probe_kernel, 1, 1, stream); }

}  // namespace ddp::cuda

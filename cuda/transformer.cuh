// What a transformer needs outside its chains and its fused attention. All of it is bound by
// memory, so a thread takes four elements in each access.
#pragma once

#include "cuda/device.cuh"
#include "engine/ops/attention.h"

namespace ddp::cuda {

struct VectorisedCast : Cast {
  __device__ void vector(int r, int c) const { store(y, r, c, load(x, r, c)); }
};

struct VectorisedAdd : Add {
  __device__ void vector(int r, int c) const {
    Vector sum = load(a, r, c);
    sum += load(b, r, c);
    store(y, r, c, sum);
  }
};

// A warp takes a row, and its lanes meet in shuffles. After the first pass the row is in the cache.
template <class Visit>
__device__ void for_each_vector(int cols, const Visit& visit) {
  for (int c = 4 * lane(); c < cols; c += 4 * kLanes) visit(c);
}

// It writes each result once, and works a power out again rather than store it.
struct VectorisedSoftmax : Softmax {
  __device__ void row(int r, Warp /*lanes*/) const {
    const int keys = keys_of(r);
    const uint32_t draw = mask.draw(sample_of(r), unit_of(r));
    const auto kept = [&](int key) { return mask.dropout == 0 ? 1 : mask.kept(draw, key); };
    const auto gradient_at = [&](int c) {
      return gradient.fp32 ? vector_at(gradient.fp32[r] + c) : Vector{};
    };

    float largest = -INFINITY;
    for_each_vector(keys, [&](int c) {
      const Vector s = vector_at(scores.fp32[r] + c);
      for (int k = 0; k < 4; ++k) largest = c + k < keys ? fmaxf(largest, s[k]) : largest;
    });
    largest = Warp::max(largest);
    const auto powers_at = [&](int c) {
      Vector s = vector_at(scores.fp32[r] + c);
      for (int k = 0; k < 4; ++k) s[k] = c + k < keys ? expf(s[k] - largest) : 0;
      return s;
    };

    float sum = 0;
    float mean_gradient = 0;
    for_each_vector(keys, [&](int c) {
      const Vector powers = powers_at(c);
      const Vector dp = gradient_at(c);
      for (int k = 0; k < 4; ++k) {
        sum += powers[k];
        mean_gradient += powers[k] * kept(c + k) * dp[k];
      }
    });
    const float scale = 1 / Warp::sum(sum);
    mean_gradient = Warp::sum(mean_gradient) * scale;

    for_each_vector(tokens(), [&](int c) {
      Vector p = powers_at(c);
      Vector ds = gradient_at(c);
      for (int k = 0; k < 4; ++k) {
        ds[k] = p[k] * scale * (kept(c + k) * ds[k] - mean_gradient);
        p[k] *= scale * kept(c + k);
      }
      store(scores.operand, r, c, p);
      if (gradient.fp32) store(gradient.operand, r, c, ds);
    });
  }
};

}  // namespace ddp::cuda

// What lies between a transformer's matrix products. All of it is bound by memory. So a thread
// takes four elements in each access, and a kernel does all that can be done while it has them.
#pragma once

#include "cuda/device.cuh"
#include "engine/ops/attention.h"
#include "engine/ops/layer_norm.h"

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

// This and its backward need a number of columns that is a multiple of four.
struct VectorisedLayerNorm : LayerNorm {
  __device__ void row(int r, Warp lanes) const {
    const float origin = x.at(r, 0);
    float sum = 0;
    for_each_vector(x.cols(), [&](int c) {
      for (const float value : load(x, r, c).values) sum += value - origin;
    });
    const float mean = origin + Warp::sum(sum) / x.cols();
    float squares = 0;
    for_each_vector(x.cols(), [&](int c) {
      for (const float value : load(x, r, c).values) squares += (value - mean) * (value - mean);
    });
    const float scale = 1 / sqrtf(Warp::sum(squares) / x.cols() + eps);
    if (lanes.first < 2) moments[r][lanes.first] = lanes.first == 0 ? mean : scale;
    for_each_vector(x.cols(), [&](int c) {
      const Vector value = load(x, r, c);
      const Vector gain = vector_at(weight[0] + c);
      Vector z = vector_at(bias[0] + c);
      for (int k = 0; k < 4; ++k) z[k] += (value[k] - mean) * scale * gain[k];
      store(y, r, c, z);
    });
  }
};

struct VectorisedLayerNormBackward : LayerNormBackward {
  __device__ Vector vector_normalised(int r, int c) const {
    Vector value = load(x, r, c);
    for (int k = 0; k < 4; ++k) value[k] = (value[k] - moments[r][0]) * moments[r][1];
    return value;
  }

  __device__ void add(int r, int c, Vector& sum, Vector& products) const {
    const Vector gradient = load(dy, r, c);
    const Vector normal = vector_normalised(r, c);
    sum += gradient;
    for (int k = 0; k < 4; ++k) products[k] += gradient[k] * normal[k];
  }
  __device__ void finish(int c, Sums sums) const {
    if (c < x.cols()) LayerNormBackward::finish(c, sums);
  }

  __device__ Vector scaled_gradient(int r, int c) const {
    const Vector gain = vector_at(weight[0] + c);
    Vector gradient = load(dy, r, c);
    for (int k = 0; k < 4; ++k) gradient[k] *= gain[k];
    return gradient;
  }

  __device__ void row(int r, Warp /*lanes*/) const {
    float sum_dy = 0;
    float sum_dy_x = 0;
    for_each_vector(x.cols(), [&](int c) {
      const Vector gradient = scaled_gradient(r, c);
      const Vector normal = vector_normalised(r, c);
      for (int k = 0; k < 4; ++k) {
        sum_dy += gradient[k];
        sum_dy_x += gradient[k] * normal[k];
      }
    });
    const float mean_dy = Warp::sum(sum_dy) / x.cols();
    const float mean_dy_x = Warp::sum(sum_dy_x) / x.cols();
    for_each_vector(x.cols(), [&](int c) {
      const Vector gradient = scaled_gradient(r, c);
      const Vector normal = vector_normalised(r, c);
      Vector sum = shortcut ? load(shortcut, r, c) : Vector{};
      for (int k = 0; k < 4; ++k)
        sum[k] += moments[r][1] * (gradient[k] - mean_dy - mean_dy_x * normal[k]);
      store(dx, r, c, sum);
    });
  }
};

// It writes each result once, and works a power out again rather than store it.
struct VectorisedSoftmax : Softmax {
  __device__ void row(int r, Warp /*lanes*/) const {
    const int tokens = scores.fp32.cols();
    const int keys = mask.keys(r / tokens, tokens);
    const uint32_t draw = mask.draw(r / tokens, head * tokens + r % tokens);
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

    for_each_vector(tokens, [&](int c) {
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

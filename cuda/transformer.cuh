// What lies between a transformer's matrix products. All of it is bound by memory. So a thread
// takes four elements in each access, and a kernel does all that can be done while it has them.
#pragma once

#include "cuda/device.cuh"
#include "engine/ops/attention.h"
#include "engine/ops/fused.h"

namespace ddp::cuda {

struct WideCast : Cast {
  __device__ void four_elements(int r, int c) const { set_four(y, r, c, four_at(x, r, c)); }
};

struct WideAdd : Add {
  __device__ void four_elements(int r, int c) const {
    Four sum = four_at(a, r, c);
    sum += four_at(b, r, c);
    set_four(y, r, c, sum);
  }
};

// cuBLAS has left the product in y.
__device__ inline Four with_bias(const Linear& layer, int r, int c) {
  Four z = four_at(layer.y, r, c);
  if (layer.bias) z += four(layer.bias[0] + c);
  return z;
}

struct WideBias : Linear {
  __device__ void four_elements(int r, int c) const {
    Four z = with_bias(*this, r, c);
    for (int k = 0; k < 4; ++k) z[k] = relu ? rectified(z[k]) : z[k];
    set_four(y, r, c, z);
  }
};

struct WideBiasGelu : LinearGelu {
  __device__ void four_elements(int r, int c) const {
    Four z = with_bias(first, r, c);
    if (first.y.data != second.y.data) set_four(first.y, r, c, z);  // for backward
    for (int k = 0; k < 4; ++k) z[k] = second.function.forward(z[k]);
    set_four(second.y, r, c, z);
  }
};

struct WideBiasAdd : LinearAdd {
  __device__ void four_elements(int r, int c) const {
    Four sum = with_bias(first, r, c);
    sum += four_at(second.b, r, c);
    set_four(second.y, r, c, sum);
  }
};

// Between the product that makes dx and the one that makes dweight.
struct WideGeluBackward : GeluLinearBackward {
  __device__ void four_elements(int r, int c) const {
    Four x = four_at(layer.x, r, c);
    Four dx = four_at(layer.dx, r, c);
    for (int k = 0; k < 4; ++k) {
      dx[k] = gelu.backward(x[k], dx[k]);
      x[k] = gelu.forward(x[k]);
    }
    set_four(layer.dx, r, c, dx);
    set_four(layer.x, r, c, x);
  }
};

// A warp takes a row, and its lanes meet in shuffles. After the first pass the row is in the cache.
template <class Visit>
__device__ void for_each_four(int cols, const Visit& visit) {
  for (int c = 4 * lane(); c < cols; c += 4 * kLanes) visit(c);
}

// For columns that are a multiple of four, as is the next.
struct WideLayerNorm : LayerNorm {
  __device__ void row(int r, Warp lanes) const {
    const float origin = x.at(r, 0);
    float sum = 0;
    for_each_four(x.cols(), [&](int c) {
      for (const float value : four_at(x, r, c).values) sum += value - origin;
    });
    const float mean = origin + Warp::sum(sum) / x.cols();
    float squares = 0;
    for_each_four(x.cols(), [&](int c) {
      for (const float value : four_at(x, r, c).values) squares += (value - mean) * (value - mean);
    });
    const float scale = 1 / sqrtf(Warp::sum(squares) / x.cols() + eps);
    if (lanes.first < 2) moments[r][lanes.first] = lanes.first == 0 ? mean : scale;
    for_each_four(x.cols(), [&](int c) {
      const Four value = four_at(x, r, c);
      const Four gain = four(weight[0] + c);
      Four z = four(bias[0] + c);
      for (int k = 0; k < 4; ++k) z[k] += (value[k] - mean) * scale * gain[k];
      set_four(y, r, c, z);
    });
  }
};

struct WideLayerNormBackward : LayerNormBackward {
  Tensor shortcut{};  // optional: its gradient, which is added to dx

  __device__ Four wide_normalised(int r, int c) const {
    Four value = four_at(x, r, c);
    for (int k = 0; k < 4; ++k) value[k] = (value[k] - moments[r][0]) * moments[r][1];
    return value;
  }

  __device__ void add(int r, int c, Four& sum, Four& products) const {
    const Four gradient = four_at(dy, r, c);
    const Four normal = wide_normalised(r, c);
    sum += gradient;
    for (int k = 0; k < 4; ++k) products[k] += gradient[k] * normal[k];
  }
  __device__ void finish(int c, Sums sums) const {
    if (c < x.cols()) LayerNormBackward::finish(c, sums);
  }

  __device__ Four scaled_gradient(int r, int c) const {
    const Four gain = four(weight[0] + c);
    Four gradient = four_at(dy, r, c);
    for (int k = 0; k < 4; ++k) gradient[k] *= gain[k];
    return gradient;
  }

  __device__ void row(int r, Warp /*lanes*/) const {
    float level = 0;
    float slope = 0;
    for_each_four(x.cols(), [&](int c) {
      const Four gradient = scaled_gradient(r, c);
      const Four normal = wide_normalised(r, c);
      for (int k = 0; k < 4; ++k) {
        level += gradient[k];
        slope += gradient[k] * normal[k];
      }
    });
    level = Warp::sum(level) / x.cols();
    slope = Warp::sum(slope) / x.cols();
    for_each_four(x.cols(), [&](int c) {
      const Four gradient = scaled_gradient(r, c);
      const Four normal = wide_normalised(r, c);
      Four sum = shortcut ? four_at(shortcut, r, c) : Four{};
      for (int k = 0; k < 4; ++k)
        sum[k] += moments[r][1] * (gradient[k] - level - slope * normal[k]);
      set_four(dx, r, c, sum);
    });
  }
};

// It writes each result once, and works a power out again rather than store it.
struct WideSoftmax : Softmax {
  __device__ void row(int r, Warp /*lanes*/) const {
    const int tokens = scores.wide.cols();
    const int keys = mask.keys(r / tokens, tokens);
    const uint32_t draw = mask.draw(r / tokens, head * tokens + r % tokens);
    const auto kept = [&](int key) { return mask.dropout == 0 ? 1 : mask.kept(draw, key); };
    const auto gradient_at = [&](int c) {
      return gradient.wide ? four(gradient.wide[r] + c) : Four{};
    };

    float largest = -INFINITY;
    for_each_four(keys, [&](int c) {
      const Four s = four(scores.wide[r] + c);
      for (int k = 0; k < 4; ++k) largest = c + k < keys ? fmaxf(largest, s[k]) : largest;
    });
    largest = Warp::max(largest);
    const auto powers_at = [&](int c) {
      Four s = four(scores.wide[r] + c);
      for (int k = 0; k < 4; ++k) s[k] = c + k < keys ? expf(s[k] - largest) : 0;
      return s;
    };

    float sum = 0;
    float level = 0;
    for_each_four(keys, [&](int c) {
      const Four powers = powers_at(c);
      const Four dp = gradient_at(c);
      for (int k = 0; k < 4; ++k) {
        sum += powers[k];
        level += powers[k] * kept(c + k) * dp[k];
      }
    });
    const float scale = 1 / Warp::sum(sum);
    level = Warp::sum(level) * scale;

    for_each_four(tokens, [&](int c) {
      Four p = powers_at(c);
      Four ds = gradient_at(c);
      for (int k = 0; k < 4; ++k) {
        ds[k] = p[k] * scale * (kept(c + k) * ds[k] - level);
        p[k] *= scale * kept(c + k);
      }
      set_four(scores.factor, r, c, p);
      if (gradient.wide) set_four(gradient.factor, r, c, ds);
    });
  }
};

}  // namespace ddp::cuda

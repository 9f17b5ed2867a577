// Batch norm is bound by memory, so these take four channels in each access. Each way, one kernel
// sums over the pixels and a second applies the result. Forward makes three passes over an array,
// and backward five. A shortcut adds one and two.
#pragma once

#include "cuda/device.cuh"
#include "engine/ops/batch_norm.h"

namespace ddp::cuda {

__device__ inline Four wide_normalised(const NormalisedChannels& op, int r, int c) {
  const Four mean = four(op.statistics[BatchNorm::kMean] + c);
  const Four scale = four(op.statistics[BatchNorm::kScale] + c);
  Four x = four_at(op.x, r, c);
  for (int k = 0; k < 4; ++k) x[k] = (x[k] - mean[k]) * scale[k];
  return x;
}

__device__ inline Four wide_affine(const NormalisedChannels& op, Four normal, int c) {
  const Four weight = four(op.weight[0] + c);
  Four z = four(op.bias[0] + c);
  for (int k = 0; k < 4; ++k) z[k] = fmaf(normal[k], weight[k], z[k]);
  return z;
}

struct WideBatchNorm : BatchNorm {
  __device__ void add(int r, int c, Four& sum, Four& squares) const {
    const Four value = four_at(x, r, c);
    const Four origin = four_at(x, 0, c);
    for (int k = 0; k < 4; ++k) {
      const float offset = value[k] - origin[k];
      sum[k] += offset;
      squares[k] += offset * offset;
    }
  }

  __device__ void four_elements(int r, int c) const {
    Four z = wide_affine(*this, wide_normalised(*this, r, c), c);
    if (shortcut) z += four_at(shortcut, r, c);
    for (int k = 0; k < 4; ++k) z[k] = relu ? rectified(z[k]) : z[k];
    set_four(y, r, c, z);
  }
};

struct WideBatchNormBackward : BatchNormBackward {
  __device__ Four wide_dz(Four normal, int r, int c) const {
    const Four gradient = four_at(dy, r, c);
    return relu ? where_positive(wide_affine(*this, normal, c), gradient) : gradient;
  }

  __device__ void add(int r, int c, Four& sum, Four& products) const {
    const Four normal = wide_normalised(*this, r, c);
    Four gradient = wide_dz(normal, r, c);
    if (relu_y) set_four(dy, r, c, gradient = where_positive(four_at(relu_y, r, c), gradient));
    sum += gradient;
    for (int k = 0; k < 4; ++k) products[k] += gradient[k] * normal[k];
  }

  __device__ void four_elements(int r, int c) const {
    const Four normal = wide_normalised(*this, r, c);
    const Four gain = four(weight[0] + c);
    const Four scale = four(statistics[kScale] + c);
    const Four level = four(statistics[kLevel] + c);
    const Four slope = four(statistics[kSlope] + c);
    Four rest = wide_dz(normal, r, c);
    for (int k = 0; k < 4; ++k)
      rest[k] = gain[k] * scale[k] * (rest[k] - level[k] - slope[k] * normal[k]);
    set_four(dx, r, c, rest);
  }
};

}  // namespace ddp::cuda

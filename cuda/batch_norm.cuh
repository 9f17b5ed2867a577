// Batch norm is bound by memory, so these take four channels in each access. Each way, one kernel
// sums over the pixels and a second applies the result. Forward makes three passes over an array,
// and backward five. A shortcut adds one and two.
#pragma once

#include "cuda/device.cuh"
#include "ops/batch_norm.h"

namespace ddp::cuda {

__device__ inline Four wide_normalised(const NormalisedChannels& op, int r, int c) {
  const Four mean = four(op.statistics[BatchNorm::kMean] + c);
  const Four scale = four(op.statistics[BatchNorm::kScale] + c);
  Four x = four(op.x[r] + c);
  for (int k = 0; k < 4; ++k) x[k] = (x[k] - mean[k]) * scale[k];
  return x;
}

__device__ inline Four wide_affine(const NormalisedChannels& op, Four normal, int c) {
  const Four weight = four(op.weight[0] + c);
  Four z = four(op.bias[0] + c);
  for (int k = 0; k < 4; ++k) z[k] = fmaf(normal[k], weight[k], z[k]);
  return z;
}

__device__ inline Four where_positive(Four y, Four dy) {
  for (int k = 0; k < 4; ++k) dy[k] = y[k] > 0 ? dy[k] : 0;
  return dy;
}

struct WideBatchNorm : BatchNorm {
  __device__ void add(int r, int c, Four& sum, Four& squares) const {
    const Four value = four(x[r] + c);
    const Four origin = four(x[0] + c);
    for (int k = 0; k < 4; ++k) {
      const float offset = value[k] - origin[k];
      sum[k] += offset;
      squares[k] += offset * offset;
    }
  }

  __device__ void operator()(int i) const {
    const int c = i % x.cols();
    Four z = wide_affine(*this, wide_normalised(*this, i / x.cols(), c), c);
    if (shortcut) z += four(shortcut[0] + i);
    for (int k = 0; k < 4; ++k) z[k] = relu ? rectified(z[k]) : z[k];
    four(y[0] + i) = z;
  }
};

struct WideBatchNormBackward : BatchNormBackward {
  __device__ Four wide_dz(Four normal, int r, int c) const {
    return relu ? where_positive(wide_affine(*this, normal, c), four(dy[r] + c)) : four(dy[r] + c);
  }

  __device__ void add(int r, int c, Four& sum, Four& products) const {
    const Four normal = wide_normalised(*this, r, c);
    Four gradient = wide_dz(normal, r, c);
    if (relu_y) four(dy[r] + c) = gradient = where_positive(four(relu_y[r] + c), gradient);
    sum += gradient;
    for (int k = 0; k < 4; ++k) products[k] += gradient[k] * normal[k];
  }

  __device__ void operator()(int i) const {
    const int c = i % x.cols();
    const Four normal = wide_normalised(*this, i / x.cols(), c);
    const Four gain = four(weight[0] + c);
    const Four scale = four(statistics[kScale] + c);
    const Four level = four(statistics[kLevel] + c);
    const Four slope = four(statistics[kSlope] + c);
    Four rest = wide_dz(normal, i / x.cols(), c);
    for (int k = 0; k < 4; ++k)
      rest[k] = gain[k] * scale[k] * (rest[k] - level[k] - slope[k] * normal[k]);
    four(dx[0] + i) = rest;
  }
};

}  // namespace ddp::cuda

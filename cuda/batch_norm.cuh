// Batch norm is bound by memory, so these take four channels in each access. Each way, one kernel
// sums over the pixels and a second applies the result. Forward makes three passes over an array,
// and backward five. A shortcut adds one and two.
#pragma once

#include "cuda/device.cuh"
#include "engine/ops/batch_norm.h"

namespace ddp::cuda {

__device__ inline Vector vector_normalised(const NormalisedChannels& op, int r, int c) {
  const Vector mean = vector_at(op.statistics[BatchNorm::kMean] + c);
  const Vector scale = vector_at(op.statistics[BatchNorm::kScale] + c);
  Vector x = load(op.x, r, c);
  for (int k = 0; k < 4; ++k) x[k] = (x[k] - mean[k]) * scale[k];
  return x;
}

__device__ inline Vector vector_affine(const NormalisedChannels& op, Vector normal, int c) {
  const Vector weight = vector_at(op.weight[0] + c);
  Vector z = vector_at(op.bias[0] + c);
  for (int k = 0; k < 4; ++k) z[k] = fmaf(normal[k], weight[k], z[k]);
  return z;
}

struct VectorisedBatchNorm : BatchNorm {
  __device__ void add(int r, int c, Vector& sum, Vector& squares) const {
    const Vector value = load(x, r, c);
    const Vector origin = load(x, 0, c);
    for (int k = 0; k < 4; ++k) {
      const float offset = value[k] - origin[k];
      sum[k] += offset;
      squares[k] += offset * offset;
    }
  }

  __device__ void vector(int r, int c) const {
    Vector z = vector_affine(*this, vector_normalised(*this, r, c), c);
    if (shortcut) z += load(shortcut, r, c);
    for (int k = 0; k < 4; ++k) z[k] = relu ? rectified(z[k]) : z[k];
    store(y, r, c, z);
  }
};

struct VectorisedBatchNormBackward : BatchNormBackward {
  __device__ Vector vector_dz(Vector normal, int r, int c) const {
    const Vector gradient = load(dy, r, c);
    return relu ? where_positive(vector_affine(*this, normal, c), gradient) : gradient;
  }

  __device__ void add(int r, int c, Vector& sum, Vector& products) const {
    const Vector normal = vector_normalised(*this, r, c);
    Vector gradient = vector_dz(normal, r, c);
    if (relu_y) {
      gradient = where_positive(load(relu_y, r, c), gradient);
      store(dy, r, c, gradient);
    }
    sum += gradient;
    for (int k = 0; k < 4; ++k) products[k] += gradient[k] * normal[k];
  }

  __device__ void vector(int r, int c) const {
    const Vector normal = vector_normalised(*this, r, c);
    const Vector gain = vector_at(weight[0] + c);
    const Vector scale = vector_at(statistics[kScale] + c);
    const Vector mean_dy = vector_at(statistics[kMeanDy] + c);
    const Vector mean_dy_x = vector_at(statistics[kMeanDyX] + c);
    Vector rest = vector_dz(normal, r, c);
    for (int k = 0; k < 4; ++k)
      rest[k] = gain[k] * scale[k] * (rest[k] - mean_dy[k] - mean_dy_x[k] * normal[k]);
    store(dx, r, c, rest);
  }
};

}  // namespace ddp::cuda

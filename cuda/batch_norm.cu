// Batch norm is bound by memory. Each way, one kernel sums over the pixels and a second applies the
// result. Forward makes three passes over an array, and backward five. A shortcut adds one and two.
#include "cuda/column_sums.cuh"
#include "cuda/each.cuh"
#include "cuda/image_kernels.h"

namespace ddp::cuda {
namespace {

// Four channels from c on, before the shortcut and the ReLU. Backward works it out again, and fmaf
// leaves the compiler no choice of rounding that could give it another sign there.
__device__ Four normalised(const NormParams& layer, Four x, int c) {
  const Four mean = four(layer.mean + c);
  const Four scale = four(layer.scale + c);
  const Four weight = four(layer.weight + c);
  Four z = four(layer.bias + c);
  for (int k = 0; k < 4; ++k) z[k] = fmaf((x[k] - mean[k]) * scale[k], weight[k], z[k]);
  return z;
}

// Of x less its first pixel, and of the square of that.
struct MomentSums {
  NormParams layer;
  Images x;

  __device__ void add(int i, int c, Four& sum, Four& squares) const {
    const Four value = four(x.data + i);
    const Four origin = four(x.data + c);
    for (int k = 0; k < 4; ++k) {
      const float offset = value[k] - origin[k];
      sum[k] += offset;
      squares[k] += offset * offset;
    }
  }

  __device__ void finish(int c, float sum, float squares) const {
    layer.use_batch_statistics(c, x.data[c], sum, squares, x.pixels());
  }
};

struct UseRunningStatistics {
  NormParams layer;

  __device__ void operator()(int c) const { layer.use_running_statistics(c); }
};

struct Normalise {
  NormParams layer;
  Images x;
  const float* shortcut;
  float* y;

  __device__ void operator()(int i) const {
    Four z = normalised(layer, four(x.data + i), i % x.channels);
    if (shortcut != nullptr) z += four(shortcut + i);
    four(y + i) = layer.relu ? relu(z) : z;
  }
};

// With a shortcut, the sums take dy through the ReLU in place, since the shortcut needs that too.
// Without one, both kernels tell from x where the ReLU was on, and neither reads y nor writes dy.
struct Backward {
  NormParams layer;
  Images x;
  const float* y;
  float* dy;
  bool accumulate;
  float* means;  // (2, channels), from the first kernel to the second

  __device__ Four gradient_at(int i, int c, Four value) const {
    if (!layer.relu || layer.has_shortcut) return four(dy + i);
    return relu_backward(normalised(layer, value, c), four(dy + i));
  }

  // Of dy, and of dy (x - mean).
  __device__ void add(int i, int c, Four& sum, Four& products) const {
    const Four value = four(x.data + i);
    const Four mean = four(layer.mean + c);
    Four gradient = gradient_at(i, c, value);
    if (layer.relu && layer.has_shortcut) {
      four(dy + i) = gradient = relu_backward(four(y + i), gradient);
    }
    sum += gradient;
    for (int k = 0; k < 4; ++k) products[k] += gradient[k] * (value[k] - mean[k]);
  }

  __device__ void finish(int c, float sum, float products) const {
    layer.use_gradient_sums(c, sum, products, x, accumulate, means);
  }

  __device__ void operator()(int i) const {
    const int c = i % x.channels;
    const Four value = four(x.data + i);
    const Four mean = four(layer.mean + c);
    const Four scale = four(layer.scale + c);
    const Four weight = four(layer.weight + c);
    const Four level = four(means + c);
    const Four slope = four(means + x.channels + c);
    Four dx = gradient_at(i, c, value);
    for (int k = 0; k < 4; ++k) {
      dx[k] = weight[k] * scale[k] * (dx[k] - level[k] - slope[k] * (value[k] - mean[k]));
    }
    four(x.data + i) = dx;
  }
};

}  // namespace

void norm_forward(cudaStream_t stream, const NormParams& layer, Images x, const float* shortcut,
                  Images y, bool training, Scratch* scratch) {
  if (x.count == 0) return;
  if (training) {
    sum_columns(stream, x.pixels(), x.channels, MomentSums{layer, x}, scratch);
  } else {
    for_each(stream, x.channels, 1, UseRunningStatistics{layer});
  }
  for_each(stream, x.size(), 4, Normalise{layer, x, shortcut, y.data});
}

void norm_backward(cudaStream_t stream, const NormParams& layer, Images x, Images y, Images dy,
                   bool accumulate, Scratch* scratch) {
  const Backward backward{layer, x, y.data, dy.data, accumulate, scratch->norm_means};
  sum_columns(stream, x.pixels(), x.channels, backward, scratch);
  for_each(stream, x.size(), 4, backward);
}

}  // namespace ddp::cuda

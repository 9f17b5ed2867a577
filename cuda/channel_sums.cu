// Batch norm and a convolution's bias need two sums for each channel, over all pixels. That takes
// two kernels, since blocks cannot wait for each other: in the first each leaves the sums of its
// pixels, and the second adds those up in a fixed order.
#include "cuda/each.cuh"
#include "cuda/image_kernels.h"

namespace ddp::cuda {
namespace {

// A block is kRows pixels by kGroup channels, and a thread takes four channels.
constexpr int kGroup = 32;
constexpr int kAcross = kGroup / 4;
constexpr int kRows = kEachThreads / kAcross;

// terms(index, channel, first, second) adds four channels of a pixel to their two sums.
// parts (gridDim.x, 2, channels).
template <class Terms>
__global__ void part_sums_kernel(Terms terms, ptrdiff_t pixels, int channels, float* parts) {
  __shared__ Four sums[2][kRows][kAcross];
  const int row = threadIdx.x / kAcross;
  const int across = threadIdx.x % kAcross;
  const int c = blockIdx.y * kGroup + 4 * across;
  Four first{};
  Four second{};
  for (ptrdiff_t i = blockIdx.x * kRows + row; c < channels && i < pixels; i += gridDim.x * kRows) {
    terms(i * channels + c, c, first, second);
  }
  sums[0][row][across] = first;
  sums[1][row][across] = second;
  __syncthreads();
  if (row >= 2 || c >= channels) return;
  Four total{};
  for (int r = 0; r < kRows; ++r) {
    const Four part = sums[row][r][across];
    for (int k = 0; k < 4; ++k) total[k] += part[k];
  }
  four(parts + (2 * blockIdx.x + row) * channels + c) = total;
}

// A warp for each channel. Calls finish(channel, first sum, second sum).
template <class Finish>
__global__ void finish_sums_kernel(Finish finish, int blocks, int channels, const float* parts) {
  const int c = blockIdx.x;
  double first = 0;
  double second = 0;
  for (int b = threadIdx.x; b < blocks; b += kLanes) {
    first += parts[2 * b * channels + c];
    second += parts[(2 * b + 1) * channels + c];
  }
  first = warp_sum(first);
  second = warp_sum(second);
  if (threadIdx.x == 0) finish(c, first, second);
}

// The first 2 * channels floats of `scratch` are left to `finish`.
template <class Sums>
void sum_channels(cudaStream_t stream, Images x, const Sums& sums, float* scratch) {
  const unsigned blocks = blocks_for(x.pixels(), 8 * kRows, kChannelScratch / 2 / x.channels - 1);
  float* parts = scratch + 2 * x.channels;
  launch(part_sums_kernel<Sums>, dim3(blocks, blocks_for(x.channels, kGroup)), kEachThreads, stream,
         sums, x.pixels(), x.channels, parts);
  launch(finish_sums_kernel<Sums>, x.channels, kLanes, stream, sums, static_cast<int>(blocks),
         x.channels, parts);
}

struct BiasSums {
  const float* dy;
  float* dbias;
  bool accumulate;

  __device__ void operator()(ptrdiff_t i, int /*c*/, Four& sum, Four& /*unused*/) const {
    const Four gradient = four(dy + i);
    for (int k = 0; k < 4; ++k) sum[k] += gradient[k];
  }

  __device__ void operator()(int c, double sum, double /*unused*/) const {
    dbias[c] = static_cast<float>(sum) + (accumulate ? dbias[c] : 0);
  }
};

// Of x less its first pixel, and of the square of that.
struct MomentSums {
  NormParams layer;
  Images x;

  __device__ void operator()(ptrdiff_t i, int c, Four& sum, Four& squares) const {
    const Four value = four(x.data + i);
    const Four origin = four(x.data + c);
    for (int k = 0; k < 4; ++k) {
      const float offset = value[k] - origin[k];
      sum[k] += offset;
      squares[k] += offset * offset;
    }
  }

  __device__ void operator()(int c, double sum, double squares) const {
    layer.use_batch_statistics(c, x.data[c], sum, squares, x.pixels());
  }
};

struct UseRunningStatistics {
  NormParams layer;

  __device__ void operator()(ptrdiff_t c) const {
    layer.use_running_statistics(static_cast<int>(c));
  }
};

struct Normalise {
  NormParams layer;
  Images x;
  const float* shortcut;
  float* y;

  __device__ void operator()(ptrdiff_t i) const {
    const auto c = static_cast<int>(i % x.channels);
    const Four value = four(x.data + i);
    Four z = shortcut != nullptr ? four(shortcut + i) : Four{};
    for (int k = 0; k < 4; ++k) {
      z[k] += (value[k] - layer.mean[c + k]) * layer.scale[c + k] * layer.weight[c + k] +
              layer.bias[c + k];
      if (layer.relu && z[k] < 0) z[k] = 0;
    }
    four(y + i) = z;
  }
};

// Takes dy through the ReLU, and sums it and dy (x - mean).
struct GradientSums {
  NormParams layer;
  Images x;
  const float* y;
  float* dy;
  bool accumulate;
  float* means;  // (2, channels), for InputGradient

  __device__ void operator()(ptrdiff_t i, int c, Four& sum, Four& products) const {
    Four gradient = four(dy + i);
    if (layer.relu) {
      const Four out = four(y + i);
      for (int k = 0; k < 4; ++k) gradient[k] = out[k] > 0 ? gradient[k] : 0;
      four(dy + i) = gradient;
    }
    const Four value = four(x.data + i);
    for (int k = 0; k < 4; ++k) {
      sum[k] += gradient[k];
      products[k] += gradient[k] * (value[k] - layer.mean[c + k]);
    }
  }

  __device__ void operator()(int c, double sum, double products) const {
    layer.use_gradient_sums(c, sum, products, x, accumulate, means);
  }
};

struct InputGradient {
  NormParams layer;
  Images x;
  const float* dy;
  const float* means;

  __device__ void operator()(ptrdiff_t i) const {
    const Four gradient = four(dy + i);
    Four value = four(x.data + i);
    for (int k = 0, c = static_cast<int>(i % x.channels); k < 4; ++k, ++c) {
      const float rest =
          gradient[k] - means[c] - means[x.channels + c] * (value[k] - layer.mean[c]);
      value[k] = layer.weight[c] * layer.scale[c] * rest;
    }
    four(x.data + i) = value;
  }
};

}  // namespace

void bias_backward(cudaStream_t stream, Images dy, float* dbias, bool accumulate, float* scratch) {
  sum_channels(stream, dy, BiasSums{dy.data, dbias, accumulate}, scratch);
}

void norm_forward(cudaStream_t stream, const NormParams& layer, Images x, const float* shortcut,
                  Images y, bool training, float* scratch) {
  if (x.count == 0) return;
  if (training) {
    sum_channels(stream, x, MomentSums{layer, x}, scratch);
  } else {
    for_each(stream, x.channels, 1, UseRunningStatistics{layer});
  }
  for_each(stream, x.size(), 4, Normalise{layer, x, shortcut, y.data});
}

void norm_backward(cudaStream_t stream, const NormParams& layer, Images x, Images y, Images dy,
                   bool accumulate, float* scratch) {
  sum_channels(stream, x, GradientSums{layer, x, y.data, dy.data, accumulate, scratch}, scratch);
  for_each(stream, x.size(), 4, InputGradient{layer, x, dy.data, scratch});
}

}  // namespace ddp::cuda

// Convolutions of few channels, with their bias, ReLU and pool. A thread makes a 2x2 square of two
// channels, so all that stays in its registers. The grid is (images, bands).
#include "cuda/image_kernels.h"
#include "cuda/loops.cuh"

namespace ddp::cuda {
namespace {

constexpr uint8_t kNonePassed = 4;

DDP_DEVICE int band_top(Bands bands) { return blockIdx.y * bands.rows; }

// The row of y for square (i, j) of this block's band, or -1.
DDP_DEVICE int pooled_row(Bands bands, int i, int j) {
  i += band_top(bands);
  const bool is_inside = i >= 0 && i < bands.height / 2 && j >= 0 && j < bands.width / 2;
  return is_inside ? (static_cast<int>(blockIdx.x) * (bands.height / 2) + i) * (bands.width / 2) + j
                   : -1;
}

template <int kIn>
DDP_DEVICE void copy_band(Bands bands, const float* x, float* planes) {
  for (int e = threadIdx.x; e < (2 * bands.rows + 2) * bands.pitch() * kIn; e += kDirectThreads) {
    const int pixel = e / kIn;
    const int i = 2 * band_top(bands) - 1 + pixel / bands.pitch();
    const int j = pixel % bands.pitch() - 1;
    const bool is_inside = i >= 0 && i < bands.height && j >= 0 && j < bands.width;
    copy_float_async(
        planes + e % kIn * bands.plane() + pixel,
        x + (is_inside ? ((blockIdx.x * bands.height + i) * bands.width + j) * kIn + e % kIn : 0),
        is_inside);
  }
}

// Calls visit(i, j, c, sums) for this thread's squares of the band, with the sums of their four
// pixels for the channels c and c + 1. The filters are (9, kIn, kOut + 4).
template <int kIn, int kOut, class Visit>
DDP_DEVICE void convolve_band(Bands bands, const float* planes, const float* filters,
                              const Visit& visit) {
  await_copies();
  __syncthreads();
  for (int e = threadIdx.x; e < bands.rows * bands.across() * (kOut / 2); e += kDirectThreads) {
    const int out = e % (kOut / 2) * 2;
    const int i = e / (kOut / 2) / bands.across();
    const int j = e / (kOut / 2) % bands.across();
    float sums[4][2]{};
    _Pragma("unroll 4") for (int c = 0; c < kIn; ++c) {
      float patch[4][4];
      for (int at = 0; at < 16; at += 2) {
        const auto two = *reinterpret_cast<const float2*>(
            planes + c * bands.plane() + (2 * i + at / 4) * bands.pitch() + 2 * j + at % 4);
        patch[at / 4][at % 4] = two.x;
        patch[at / 4][at % 4 + 1] = two.y;
      }
      DDP_UNROLL for (int tap = 0; tap < 9; ++tap) {
        const auto weights =
            *reinterpret_cast<const float2*>(filters + (tap * kIn + c) * (kOut + 4) + out);
        for (int q = 0; q < 4; ++q) {
          sums[q][0] += patch[q / 2 + tap / 3][q % 2 + tap % 3] * weights.x;
          sums[q][1] += patch[q / 2 + tap / 3][q % 2 + tap % 3] * weights.y;
        }
      }
    }
    visit(i, j, out, sums);
  }
}

template <int kIn, int kOut>
__global__ void __launch_bounds__(kDirectThreads)
    direct_conv_kernel(const __grid_constant__ DirectConv op) {
  if (!has_bf16_instructions()) return;
  float* filters = &dynamic_shared_memory<float>();
  float* planes = filters + 9 * kIn * (kOut + 4);
  for (int e = threadIdx.x; e < kOut * 9 * kIn; e += kDirectThreads)
    copy_float_async(filters + e % (9 * kIn) * (kOut + 4) + e / (9 * kIn), op.weight[0] + e, true);
  copy_band<kIn>(op.bands, op.x[0], planes);
  convolve_band<kIn, kOut>(op.bands, planes, filters,
                           [&](int i, int j, int c, const float(&sums)[4][2]) {
                             const int row = pooled_row(op.bands, i, j);
                             if (row < 0) return;
                             for (int v = 0; v < 2; ++v) {
                               const float bias = op.bias[0][c + v];
                               float largest = 0;
                               uint8_t winner = kNonePassed;
                               for (int q = 0; q < 4; ++q) {
                                 const float z = sums[q][v] + bias;
                                 const bool wins = z > largest || z != z;
                                 largest = wins ? z : largest;
                                 winner = wins ? q : winner;
                               }
                               op.y[0][row * kOut + c + v] = largest;
                               op.winners.as<uint8_t>()[row * kOut + c + v] = winner;
                             }
                           });
}

// A square's gradient in one channel, and the pixel that gets it.
struct alignas(8) PooledGradient {
  float value;
  int winner;
};

template <int kOut>
DDP_DEVICE PooledGradient pooled_gradient(const DirectConvBackward& op, int i, int j, int c) {
  const int row = pooled_row(op.bands, i, j);
  const int winner = row < 0 ? kNonePassed : op.winners.as<uint8_t>()[row * kOut + c];
  const float value = row < 0 ? 0 : op.dy[0][row * kOut + c];
  return {winner == kNonePassed ? 0 : value, winner};
}

// The same convolution, of dy spread out to its winners, with the filters turned round.
template <int kIn, int kOut>
__global__ void __launch_bounds__(kDirectThreads)
    direct_data_gradient_kernel(const __grid_constant__ DirectConvBackward op) {
  if (!has_bf16_instructions()) return;
  const Bands bands = op.bands;
  float* filters = &dynamic_shared_memory<float>();
  float* planes = filters + 9 * kOut * (kIn + 4);
  for (int e = threadIdx.x; e < kOut * 9 * kIn; e += kDirectThreads) {
    copy_float_async(filters + ((8 - e / kIn % 9) * kOut + e / (9 * kIn)) * (kIn + 4) + e % kIn,
                     op.weight[0] + e, true);
  }
  const int across = bands.across() + 2;
  _Pragma("unroll 4") for (int e = threadIdx.x; e < (bands.rows + 2) * across * kOut;
                           e += kDirectThreads) {
    const int i = e / kOut / across - 1;
    const int j = e / kOut % across - 1;
    const PooledGradient gradient = pooled_gradient<kOut>(op, i, j, e % kOut);
    for (int q = 0; q < 4; ++q) {
      const int down = 2 * i + 1 + q / 2;
      const int right = 2 * j + 1 + q % 2;
      if (down < 0 || down >= 2 * bands.rows + 2 || right < 0 || right >= bands.pitch()) continue;
      planes[e % kOut * bands.plane() + down * bands.pitch() + right] =
          q == gradient.winner ? gradient.value : 0;
    }
  }
  convolve_band<kOut, kIn>(
      bands, planes, filters, [&](int i, int j, int c, const float(&sums)[4][2]) {
        for (int q = 0; q < 4; ++q) {
          const int down = 2 * (band_top(bands) + i) + q / 2;
          const int right = 2 * j + q % 2;
          if (down >= bands.height || right >= bands.width) continue;
          for (int v = 0; v < 2; ++v)
            op.dx[0][((blockIdx.x * bands.height + down) * bands.width + right) * kIn + c + v] =
                sums[q][v];
        }
      });
}

// Only winners have a gradient, which is a quarter of the work. A thread takes the nine taps of one
// pair of channels, and a share of the band's squares. A block leaves (10, kIn, kOut), of which the
// tenth is the bias's.
template <int kIn, int kOut>
__global__ void __launch_bounds__(kDirectThreads)
    direct_weight_gradient_kernel(const __grid_constant__ DirectConvBackward op) {
  if (!has_bf16_instructions()) return;
  constexpr int kPairs = kIn * kOut;
  constexpr int kShares = kDirectThreads / kPairs;
  struct alignas(8) Term {
    float gradient;
    int window;  // where the winner's starts in a plane
  };
  __shared__ float staged[10][kDirectThreads];
  const Bands bands = op.bands;
  const int t = threadIdx.x;
  const int squares = bands.rows * bands.across();
  Term* terms = &dynamic_shared_memory<Term>();
  auto* planes = reinterpret_cast<float*>(terms + squares * kOut);
  copy_band<kIn>(bands, op.x[0], planes);
  _Pragma("unroll 4") for (int e = t; e < squares * kOut; e += kDirectThreads) {
    const int i = e / kOut / bands.across();
    const int j = e / kOut % bands.across();
    const auto [value, winner] = pooled_gradient<kOut>(op, i, j, e % kOut);
    terms[e] = {value, (2 * i + winner / 2 % 2) * bands.pitch() + 2 * j + winner % 2};
  }
  await_copies();
  __syncthreads();
  float sums[10]{};
  _Pragma("unroll 4") for (int square = t / kPairs; square < squares && t < kShares * kPairs;
                           square += kShares) {
    const Term term = terms[square * kOut + t % kOut];
    const float* window = planes + t / kOut % kIn * bands.plane() + term.window;
    for (int tap = 0; tap < 9; ++tap)
      sums[tap] += term.gradient * window[tap / 3 * bands.pitch() + tap % 3];
    sums[9] += term.gradient;
  }
  for (int tap = 0; tap < 10; ++tap) staged[tap][t] = sums[tap];
  __syncthreads();
  for (int e = t; e < 10 * kPairs; e += kDirectThreads) {
    float sum = 0;
    for (int share = 0; share < kShares; ++share)
      sum += staged[e / kPairs][share * kPairs + e % kPairs];
    op.parts[0][(blockIdx.x * gridDim.y + blockIdx.y) * 10 * kPairs + e] = sum;
  }
}

// Adds up the blocks' parts. A block takes 32 sums, and each of its warps a share of the parts.
template <int kIn, int kOut>
__global__ void __launch_bounds__(kDirectThreads)
    direct_sum_kernel(const __grid_constant__ DirectConvBackward op, int parts) {
  __shared__ float staged[kDirectThreads];
  const int e = blockIdx.x * kLanes + lane();
  const bool is_real = e < (9 * kIn + 1) * kOut;
  float sum = 0;
  _Pragma("unroll 8") for (int part = warp(); part < parts; part += kDirectThreads / kLanes) {
    sum += is_real ? op.parts[0][part * 10 * kIn * kOut + e] : 0;
  }
  staged[threadIdx.x] = sum;
  __syncthreads();
  if (warp() > 0 || !is_real) return;
  for (int other = lane() + kLanes; other < kDirectThreads; other += kLanes) sum += staged[other];
  if (e < 9 * kIn * kOut) {
    op.dweight.put(0, e % kOut * 9 * kIn + e / kOut, sum);
  } else {
    op.dbias.put(0, e % kOut, sum);
  }
}

template <int kIn, int kOut>
void launch_direct(cudaStream_t stream, const DirectConv& op) {
  if (op.x.count() == 0) return;
  launch_tuned(direct_conv_kernel<kIn, kOut>, dim3(op.x.count(), op.bands.count()), kDirectThreads,
               op.bands.convolving_bytes(kIn, kOut), stream, op);
}

template <int kIn, int kOut>
void launch_direct(cudaStream_t stream, const DirectConvBackward& op) {
  const dim3 grid(op.x.count(), op.bands.count());
  if constexpr (kIn % 2 == 0) {
    if (op.dx && grid.x > 0)
      launch_tuned(direct_data_gradient_kernel<kIn, kOut>, grid, kDirectThreads,
                   op.bands.convolving_bytes(kOut, kIn), stream, op);
  }
  if (!op.dweight) return;
  if (grid.x > 0)
    launch_tuned(direct_weight_gradient_kernel<kIn, kOut>, grid, kDirectThreads,
                 op.bands.weight_gradient_bytes(kIn, kOut), stream, op);
  launch_tuned(direct_sum_kernel<kIn, kOut>, blocks_for((9 * kIn + 1) * kOut, kLanes),
               kDirectThreads, 0, stream, op, static_cast<int>(grid.x * grid.y));
}

template <size_t kIndex = 0, class Direction>
void launch_for_channels(cudaStream_t stream, const Direction& op) {
  constexpr std::pair<int, int> kChannels = kDirectChannels[kIndex];
  if (op.x.cols() == kChannels.first)
    return launch_direct<kChannels.first, kChannels.second>(stream, op);
  if constexpr (kIndex + 1 < std::size(kDirectChannels))
    launch_for_channels<kIndex + 1>(stream, op);
}

}  // namespace

void run_tuned(const GpuLoops& on, const DirectConv& op) { launch_for_channels(on.stream, op); }
void run_tuned(const GpuLoops& on, const DirectConvBackward& op) {
  launch_for_channels(on.stream, op);
}

}  // namespace ddp::cuda

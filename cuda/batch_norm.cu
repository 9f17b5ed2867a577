// The two launches of batch norm. The channels are cut into slices, and the blocks that share a
// blockIdx.x take one slice at a time.
#include "cuda/batch_norm.cuh"

#include "cuda/image_kernels.h"

namespace ddp::cuda {
namespace {

constexpr int kNormThreads = 512;
constexpr int kWidestSlice = 16;  // packs

struct Slicing {
  int width;      // packs in a slice: a power of two
  float2* parts;  // (slices, gridDim.y, channels in a slice)
};

// Adds up the threads' two sums for each channel of the slice. Thread c gets those of channel c.
template <int kSize>
DDP_DEVICE float2 sum_down_block(Floats<kSize>* sums, int width) {
  __shared__ float2 staged[kNormThreads / kLanes * kWidestSlice * kSize];
  for (int bit = width; bit < kLanes; bit *= 2) {
    DDP_UNROLL for (int k = 0; k < 2 * kSize; ++k) {
      sums[k % 2][k / 2] += __shfl_xor_sync(kAllLanes, sums[k % 2][k / 2], bit);
    }
  }
  __syncthreads();
  DDP_UNROLL for (int k = 0; k < kSize; ++k) {
    if (lane() < width) staged[(warp() * kSize + k) * width + lane()] = {sums[0][k], sums[1][k]};
  }
  __syncthreads();
  const int c = threadIdx.x;
  float2 total{};
  for (int w = 0; w < kNormThreads / kLanes && c < width * kSize; ++w) {
    const float2 part = staged[(w * kSize + c % kSize) * width + c / kSize];
    total = {total.x + part.x, total.y + part.y};
  }
  return total;
}

// A thread's share of the groups.
struct Turns {
  DDP_DEVICE Turns(int width, int groups)
      : across(threadIdx.x % width),
        down(threadIdx.x / width),
        height(kNormThreads / width),
        first(blockIdx.y * height + down),
        step(gridDim.y * height),
        count((groups - first + step - 1) / step) {}

  int across, down, height, first, step, count;
};

template <class Direction>
__global__ void __launch_bounds__(kNormThreads, 1)
    norm_sums_kernel(const __grid_constant__ Direction op, Slicing slicing) {
  const Turns turns(slicing.width, op.groups);
  const unsigned channels = slicing.width * Direction::kSize;
  for (int slice = blockIdx.x; slice * slicing.width < op.packs; slice += gridDim.x) {
    const int p = slice * slicing.width + turns.across;
    typename Direction::Values sums[2]{};
    const typename Direction::Values origin = op.origin(p);
    for (int i = 0; i < turns.count; ++i) op.add(turns.first + i * turns.step, p, origin, sums);
    const float2 total = sum_down_block(sums, slicing.width);
    if (threadIdx.x < channels)
      slicing.parts[(slice * gridDim.y + blockIdx.y) * channels + threadIdx.x] = total;
  }
}

// Each block adds up its slice's parts for itself, so that none waits for another.
template <class Direction>
__global__ void __launch_bounds__(kNormThreads, 1)
    norm_apply_kernel(const __grid_constant__ Direction op, Slicing slicing) {
  constexpr int kSize = Direction::kSize;
  __shared__ float4 factors[kSize][kWidestSlice];
  const Turns turns(slicing.width, op.groups);
  const unsigned channels = slicing.width * kSize;
  for (int slice = blockIdx.x; slice * slicing.width < op.packs; slice += gridDim.x) {
    const int c = slice * channels + threadIdx.x;
    typename Direction::Channel own{};
    if (threadIdx.x < channels) own = op.channel(c);
    Floats<kSize> sums[2]{};
    for (unsigned b = turns.down; op.sums() && b < gridDim.y; b += turns.height) {
      const auto* parts = reinterpret_cast<const float4*>(
          slicing.parts + (slice * gridDim.y + b) * channels + turns.across * kSize);
      DDP_UNROLL for (int k = 0; k < kSize; k += 2) {
        const float4 two = parts[k / 2];
        sums[0][k] += two.x;
        sums[1][k] += two.y;
        sums[0][k + 1] += two.z;
        sums[1][k + 1] += two.w;
      }
    }
    const float2 total = sum_down_block(sums, slicing.width);
    if (threadIdx.x < channels)
      factors[threadIdx.x % kSize][threadIdx.x / kSize] = op.finish(c, own, {total.x, total.y});
    __syncthreads();
    float4 by[kSize];
    for (int k = 0; k < kSize; ++k) by[k] = factors[k][turns.across];
    // Backwards, since the L2 cache still has what was read last.
    for (int i = turns.count - 1; i >= 0 && op.applies(); --i)
      op.apply(turns.first + i * turns.step, slice * slicing.width + turns.across, by);
  }
}

// There is a block for each multiprocessor. `tensors` is how many of x's size a pass reads.
template <class Direction>
void launch_norm(const GpuLoops& on, const Direction& op, int tensors) {
  constexpr int64_t kCacheBytes = 50 << 20;
  const bool fits_cache = int64_t{sizeof(Pack)} * tensors * op.rows * op.packs <= kCacheBytes;
  int width = fits_cache ? kWidestSlice / 2 : kWidestSlice;
  while (op.packs % width != 0) width /= 2;
  const int slices = op.packs / width;
  const int blocks = on.gpu.multiprocessors_for_sums();
  int teams = std::min(slices, blocks);
  while (slices % teams != 0) --teams;
  const size_t room = kWorkspaceBytes / sizeof(float2) / (op.packs * Direction::kSize);
  const dim3 grid(
      teams, blocks_for(op.groups, kNormThreads / width, std::min<size_t>(blocks / teams, room)));
  const Slicing slicing{width, static_cast<float2*>(on.blas->workspace())};
  if (op.sums())
    launch_tuned(norm_sums_kernel<Direction>, grid, kNormThreads, 0, on.stream, op, slicing);
  launch_tuned(norm_apply_kernel<Direction>, grid, kNormThreads, 0, on.stream, op, slicing);
}

template <template <bool, bool> class Direction, class Fused>
void launch_for_type(const GpuLoops& on, const Fused& op, int tensors) {
  if (op.norm.x.type == Tensor::bf16) {
    op.is_pooled ? launch_norm(on, Direction<true, true>(op), tensors)
                 : launch_norm(on, Direction<true, false>(op), tensors);
  } else {
    op.is_pooled ? launch_norm(on, Direction<false, true>(op), tensors)
                 : launch_norm(on, Direction<false, false>(op), tensors);
  }
}

}  // namespace

void run_tuned(const GpuLoops& on, const FusedNorm& op) {
  if (op.norm.x.count() > 0) launch_for_type<NormForward>(on, op, 1);
}

void run_tuned(const GpuLoops& on, const FusedNormBackward& op) {
  launch_for_type<NormBackward>(on, op, 2);
}

}  // namespace ddp::cuda

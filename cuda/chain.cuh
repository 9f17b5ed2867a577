// The one kernel that runs any chain, forward or backward: see ops/chain.h. A block takes a row at
// a time. It is bound by memory, so all of a row's loads are issued before its first barrier.
#pragma once

#include "cuda/packed.cuh"
#include "engine/ops/chain.h"

namespace ddp::cuda {

// A thread's kCount columns of the block's row. A thread past the row's end is not live: it loads
// the last columns again, and adds and stores nothing.
template <class Pass, int kCount, int kMostThreads>
struct GpuLane {
  static constexpr bool kIsBackward = Pass::kIsBackward;
  static constexpr int count = kCount;
  using Values = Floats<kCount>;
  using Loaded = Packed<kCount>;

  // This limits a thread's registers, so that a multiprocessor has room for so many threads.
  static constexpr int kResidentThreads = std::max(kMostThreads, kIsBackward ? 384 : 640);
  // Where parameters and sums take many registers, too few rows fit to keep the memory busy.
  static constexpr bool kPrefetches = Pass::kParameters >= 6;

  unsigned cols, col, row, area;
  bool is_live;
  int32_t position;
  int64_t step;
  float values[kCount][Pass::kParameterRoom];
  float sums[kCount][Pass::kParameterRoom];
  bool only_prefetches;  // the compiler knows it wherever it is tested
  int half;  // of shared memory. The two are used in turn, so that an exchange takes one barrier

  template <class T>
  DDP_DEVICE T read(const T* address) const {
    if (!only_prefetches) return *address;
    prefetch(address);
    return {};
  }

  // Zeros if x is absent.
  template <int kValues>
  DDP_DEVICE Packed<kValues> load_from(const Tensor& x, unsigned first) const {
    const unsigned index = row * x.stride + first;
    if (x && !only_prefetches) return load_packed<kValues>(x.data, index, x.type == Tensor::bf16);
    if (x) prefetch(x.as<char>() + size_t{index} * x.element_bytes());
    return {{}, x.type == Tensor::bf16};
  }

  // With kShrink, the tensor has one column for every kShrink of the row's.
  template <int kShrink = 1>
  DDP_DEVICE Packed<kCount / kShrink> load(const Tensor& x) const {
    return load_from<kCount / kShrink>(x, col / kShrink);
  }
  template <int kShrink = 1>
  DDP_DEVICE void store(const Tensor& y, const Values& x) const {
    if (!y || !is_live) return;
    store_packed<kCount / kShrink>(y.data, row * y.stride + col / kShrink, y.type == Tensor::bf16,
                                   x);
  }

  // A narrow row, kTimes side by side.
  template <int kTimes>
  DDP_DEVICE Loaded load_repeated(const Tensor& x) const {
    return load_from<kCount>(x, col % (cols / kTimes));
  }

  // The sum of the row's kTimes parts.
  template <int kTimes>
  DDP_DEVICE void store_folded(const Tensor& y, const Values& x) {
    __shared__ Words<kCount> halves[2][kMostThreads];
    void* wide = halves[half ^= 1];
    store_packed<kCount>(wide, threadIdx.x * kCount, /*is_bf16=*/false, x);
    __syncthreads();
    Values folded{};
    for (int i = 0; i < kTimes; ++i) {
      const auto part = load_packed<kCount / kTimes>(wide, (i * cols + col) / kTimes, false);
      for (int k = 0; k < kCount / kTimes; ++k) folded[k] += part[k];
    }
    store<kTimes>(y, folded);
  }

  // Each term's sum over the row's lanes.
  template <int kTerms>
  DDP_DEVICE Floats<kTerms> sum(Floats<kTerms> terms) {
    constexpr int kMostWarps = kMostThreads / kLanes;
    __shared__ Words<kMostWarps> halves[2][kTerms];
    Words<kMostWarps>* of_warps = halves[half ^= 1];
    // The last warp also writes zeros for the warps that this block lacks.
    const int slot = warp() + lane();
    const bool writes = lane() == 0 || (threadIdx.x + kLanes >= blockDim.x && slot < kMostWarps);
    for (int i = 0; i < kTerms; ++i) {
      const float of_warp = Warp::sum(is_live ? terms[i] : 0);
      if (writes) of_warps[i].at[slot] = lane() == 0 ? __float_as_uint(of_warp) : 0;
    }
    __syncthreads();
    for (int i = 0; i < kTerms; ++i) {
      const Words<kMostWarps> parts = of_warps[i];
      terms[i] = -0.0F;
      for (const uint32_t part : parts.at) terms[i] += __uint_as_float(part);
    }
    return terms;
  }

  template <class Term>
  DDP_DEVICE float mean(const Term& term) {
    Floats<1> own{-0.0F};
    for (int k = 0; k < kCount; ++k) own[0] += term(k);
    return sum(own)[0] * (1.0F / cols);
  }
};

struct ChainJob {
  unsigned rows, area;
  const float* parameters[kMostChainParameters];  // null where a stage is off
  float* parts;  // backward's column sums: (parameters, gridDim.x, cols)
};

// The grid is (blocks that share the rows, pieces of a row).
template <class Pass, class Lane>
__global__ void __launch_bounds__(Lane::kResidentThreads) chain_kernel(Pass op, ChainJob job) {
  const unsigned col = (blockIdx.y * blockDim.x + threadIdx.x) * Lane::count;
  Lane own{};
  own.cols = op.cols;
  own.col = min(col, own.cols - Lane::count);
  own.area = job.area;
  own.is_live = col < own.cols;
  own.position = op.state->position;
  own.step = op.state->step;
  const auto prefetch_row = [&](unsigned row) {
    if (!Lane::kPrefetches || row >= job.rows) return;
    Lane ahead = own;
    ahead.row = row;
    ahead.only_prefetches = true;
    op.stages.fetch(ahead);
  };
  prefetch_row(blockIdx.x);

  DDP_UNROLL for (int p = 0; p < Pass::kParameters; ++p) {
    if (job.parameters[p] == nullptr) continue;
    const auto values = load_packed<Lane::count>(job.parameters[p], own.col, /*is_bf16=*/false);
    for (int k = 0; k < Lane::count; ++k) own.values[k][p] = values[k];
  }

  DDP_ROLLED for (own.row = blockIdx.x; own.row < job.rows; own.row += gridDim.x) {
    const auto in = op.stages.fetch(own);
    prefetch_row(own.row + gridDim.x);
    op.row(own, in);
  }

  DDP_UNROLL for (int p = 0; p < Pass::kParameters; ++p) {
    typename Lane::Values sums;
    for (int k = 0; k < Lane::count; ++k) sums[k] = own.sums[k][p];
    const unsigned index = (p * gridDim.x + blockIdx.x) * own.cols + col;
    if (Pass::kIsBackward && own.is_live)
      store_packed<Lane::count>(job.parts, index, /*is_bf16=*/false, sums);
  }
}

// Takes the narrowest of the chain's kernels that fits its rows.
template <int kWidth, class Kind, bool kBackward>
void run_chain(cudaStream_t stream, GpuSize gpu, void* workspace,
               const ChainPass<Kind, kBackward>& op) {
  if constexpr (kWidth < Kind::kWidest) {
    if (op.cols > kWidth) return run_chain<2 * kWidth>(stream, gpu, workspace, op);
  }
  using Pass = ChainPass<Kind, kBackward>;
  constexpr int kCount = kWidth <= 1024 ? 4 : 8;
  using Lane = GpuLane<Pass, kCount, kWidth / kCount>;
  const auto kernel = chain_kernel<Pass, Lane>;

  const Tensor all = op.activation();
  const ChainParameters parameters = op.parameters();
  ChainJob job{};
  job.rows = all.rows();
  job.area = all.area();
  for (int p = 0; p < Pass::kParameters; ++p) job.parameters[p] = parameters.at[p].value[0];
  job.parts = static_cast<float*>(workspace);

  const unsigned pieces = blocks_for(op.cols, kWidth);
  const unsigned threads = blocks_for(op.cols, pieces * kCount * kLanes) * kLanes;
  const int wave = gpu.is_reproducible ? Scratch::kFullGrid / 2
                                       : gpu.multiprocessors * resident_blocks(kernel, threads);
  // More blocks even out the multiprocessors' loads, but each has to read or write its columns.
  const int waves = kBackward || Lane::kPrefetches ? 1 : 3;
  const size_t room = kWorkspaceBytes / sizeof(float) / Pass::kParameterRoom / op.cols;
  const unsigned blocks =
      blocks_for(job.rows, 1, std::min<size_t>(blocks_for(waves * wave, pieces), room));
  launch_tuned(kernel, dim3(blocks, pieces), threads, 0, stream, op, job);
  if (kBackward) add_column_sums(stream, parameters, job.parts, blocks, op.cols);
}

}  // namespace ddp::cuda

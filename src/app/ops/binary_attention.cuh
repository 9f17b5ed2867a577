// Binarised attention on the engine's fused kernels. BinarySoftmax is its plain form.
#pragma once

#include "app/ops/binary.h"
#include "cuda/attention_backward.cuh"
#include "cuda/loops.cuh"

namespace ddp::cuda {

// In backward, the mean is dy . `unrounded`.
struct BinaryRule : PlainRule {
  explicit BinaryRule(const Tensor& clip, const Tensor& parts = {})
      : clip_(clip[0]), parts_(parts) {}

  DDP_DEVICE void start() {
    value_gain = *clip_;
    per_clip_ = 1 / value_gain;
    halfway_ = value_gain < 0 ? INFINITY : value_gain / 2;
  }

  // In units of the clip. A NaN stays one.
  DDP_DEVICE float rounded(float p) const { return static_cast<float>(p > halfway_) + 0 * p; }
  DDP_DEVICE float unclipped(float p) const { return p <= value_gain ? p : 0; }

  DDP_DEVICE void operator()(float& p, float& d, float mean, bool /*is_dropped*/) {
    to_clip_ += d * (static_cast<float>(p > halfway_) - unclipped(p) * per_clip_);
    d = unclipped(p) * d - p * mean;
    p = rounded(p);
  }

  DDP_DEVICE void finish(int64_t index, float* of_warps) const {
    const float of_warp = Warp::sum(to_clip_);
    if (lane() == 0) of_warps[warp()] = of_warp;
    __syncthreads();
    if (threadIdx.x != 0) return;
    float sum = 0;
    for (unsigned w = 0; w < blockDim.x / kLanes; ++w) sum += of_warps[w];
    parts_[index][0] = sum;
  }

 private:
  const float* clip_;
  Tensor parts_;
  float per_clip_ = 0;
  float halfway_ = 0;
  float to_clip_ = 0;
};

// A probability must be whole before it is rounded, so a first sweep finds the sums.
template <int kSize>
__global__ void __launch_bounds__(kForwardThreads, 2)
    binary_attention_kernel(AttentionJob job, BinaryRule rule, Bf16Rows unrounded) {
  if (!has_bf16_instructions()) return;
  constexpr int kStack = kStackFor<kSize>;
  using Row = SharedRow<kSize>;
  auto& shared = dynamic_shared_memory<ForwardMemory<kSize>>();
  const int sample = blockIdx.z;
  const int head = blockIdx.y;
  const int first = blockIdx.x * kTile * kStack;
  const int own = first + uniform_warp() * 16 * kStack;
  const int keys = job.tokens;
  const KeyRange end{keys, keys, own < keys ? keys : 0, keys};
  const int64_t origin = int64_t{sample} * keys;
  copy_rows<kTile * kStack, kForwardThreads>(shared.q, job.q.from(origin + first, head * kSize),
                                             keys - first);
  rule.start();
  RunningSoftmax<kSize, /*kDrops=*/false> rows[kStack];
  DDP_UNROLL for (int m = 0; m < kStack; ++m) rows[m].start(job, sample, head, own + 16 * m);
  uint32_t q[kSize / 16][kStack][4];

  const auto add_up = [&](bool is_masked, Row* k, Row* /*v*/, int key) {
    float s[kStack][16] = {};
    add_abt(s, q, k);
    DDP_UNROLL for (int m = 0; m < kStack; ++m) {
      float top[2];
      float no_result[1] = {};
      if (is_masked) rows[m].hide_unseen(job, s[m], key, keys);
      if (__any_sync(kAllLanes, rows[m].needs_raising(s[m], top))) rows[m].raise(top, no_result);
      rows[m].exponentiate(job, s[m], key);
    }
  };
  sweep_keys<kSize>(
      job, origin, end, [&] { load_operands(q, shared.q + own - first); }, add_up);
  DDP_UNROLL for (int m = 0; m < kStack; ++m) rows[m].finish(job, sample * job.heads + head, keys,
                                                             keys);
  __syncthreads();

  float y[2 * kStack][kSize / 2] = {};  // y's rows, and then the unrounded ones
  const auto attend = [&](bool is_masked, Row* k, Row* v, int key) {
    float s[kStack][16] = {};
    float weights[2 * kStack][16];
    add_abt(s, q, k);
    DDP_UNROLL for (int m = 0; m < kStack; ++m) {
      if (is_masked) rows[m].hide_unseen(job, s[m], key, keys);
      DDP_UNROLL for (int i = 0; i < 16; ++i) {
        const float p = fast_exp2(s[m][i] * kToLog2<kSize> - rows[m].shift[row_of(i)]);
        weights[m][i] = rule.rounded(p);
        weights[kStack + m][i] = rule.unclipped(p);
      }
    }
    add_values(y, weights, v);
  };
  sweep_keys<kSize>(
      job, origin, end, [] {}, attend);
  DDP_UNROLL for (int m = 0; m < kStack; ++m) {
    const int row = own + 16 * m;
    store_rows(job.y.from(origin + row, head * kSize), keys - row, y[m], rule.value_gain,
               rule.value_gain);
    store_rows(unrounded.from(origin + row, head * kSize), keys - row, y[kStack + m], 1, 1);
  }
}

}  // namespace ddp::cuda

namespace ddp {

template <>
void run_on_gpu(const BinaryAttention& op, cuda::GpuLoops& on) {
  if (!op.unrounded) return op.run(on);
  cuda::with_head_size(op.unrounded.cols() / op.attention.heads, [&](auto size) {
    cuda::launch_forward<size>(on.stream, cuda::binary_attention_kernel<size>, op.attention,
                               cuda::BinaryRule(op.clip), cuda::Bf16Rows(op.unrounded));
  });
}

template <>
void run_on_gpu(const BinaryAttentionBackward& op, cuda::GpuLoops& on) {
  if (!op.attention.y) return op.run(on);
  cuda::with_head_size(op.attention.y.cols() / op.attention.heads, [&](auto size) {
    cuda::launch_backward<size>(on.stream, on.gpu, op.attention,
                                cuda::BinaryRule(op.clip, op.parts));
  });
  BinaryAttentionBackward of_heads = op;
  of_heads.parts = op.parts.columns(0, 1);
  on.total(of_heads.parts, of_heads);
}

}  // namespace ddp

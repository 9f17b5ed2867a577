// Cross-entropy over many classes. A block takes a row, and reads it twice: the second time from
// the L2 cache.
#pragma once

#include "cuda/loops.cuh"
#include "engine/core/fast_math.h"
#include "engine/ops/loss.h"

namespace ddp::cuda {

constexpr int kLossThreads = 512;

// Combines all threads' values, and gives every thread the result.
template <class Combine>
DDP_DEVICE float across_loss_block(float own, Combine combine) {
  __shared__ float of_warps[kLossThreads / kLanes];
  own = across_warp(own, combine);
  __syncthreads();  // the readers of the call before are done
  if (lane() == 0) of_warps[warp()] = own;
  __syncthreads();
  own = of_warps[0];
  for (int w = 1; w < kLossThreads / kLanes; ++w) own = combine(own, of_warps[w]);
  return own;
}

// Calls visit(c, z) for this thread's share of the row: the eight logits from column c on, with
// -infinity for those past the last. It keeps 128 bytes in flight.
template <bool kIsBf16, class Visit>
DDP_DEVICE void for_each_eight(const Tensor& logits, const Visit& visit) {
  constexpr int kLoads = kIsBf16 ? 8 : 4;
  constexpr int kStep = 8 * kLossThreads;
  const int classes = logits.cols();
  for (int first = 8 * threadIdx.x; first < classes; first += kLoads * kStep) {
    Packed<8> in[kLoads];
    DDP_UNROLL for (int i = 0, c = first; i < kLoads; ++i, c += kStep) {
      in[i] = c < classes ? load_packed<8>(logits.data, blockIdx.x * logits.stride + c, kIsBf16)
                          : Packed<8>{{}, kIsBf16};
    }
    DDP_UNROLL for (int i = 0, c = first; i < kLoads; ++i, c += kStep) {
      Floats<8> z;
      for (int k = 0; k < 8; ++k) z[k] = in[i][k];
      for (int k = 0; c + 8 > classes && k < 8; ++k) z[k] = c + k < classes ? z[k] : -INFINITY;
      if (c < classes) visit(c, z);
    }
  }
}

// Leaves the row's loss, and whether its answer is right.
template <bool kIsBf16>
__global__ void __launch_bounds__(kLossThreads, 2) cross_entropy_kernel(Loss op, Terms* of_rows) {
  const int r = blockIdx.x;
  const int classes = op.logits.cols();
  const bool is_soft = op.labels.type == Tensor::f32;
  const int label = is_soft ? -1 : op.label_of(r);
  const auto store_gradient = [&](int c, const Floats<8>& gradient) {
    if (!op.dlogits) return;
    store_packed<8>(op.dlogits.data, r * op.dlogits.stride + c, op.dlogits.type == Tensor::bf16,
                    gradient);
  };
  if (!is_soft && label < 0) {
    for (int c = 8 * threadIdx.x; c < classes; c += 8 * kLossThreads) store_gradient(c, {});
    if (threadIdx.x == 0) of_rows[r] = {};
    return;
  }
  const auto add = [](float a, float b) { return a + b; };
  const auto larger = [](float a, float b) { return fmaxf(a, b); };

  // The sum of exp(z - own_largest) is rescaled whenever the largest so far grows.
  float own_largest = -1e30F;
  float sum = 0;
  for_each_eight<kIsBf16>(op.logits, [&](int /*c*/, const Floats<8>& z) {
    const float before = own_largest;
    for (int k = 0; k < 8; ++k) own_largest = fmaxf(own_largest, z[k]);
    sum *= fast_exp2((before - own_largest) * kLog2e);
    for (int k = 0; k < 8; ++k) sum += fast_exp2((z[k] - own_largest) * kLog2e);
  });
  const float largest = across_loss_block(own_largest, larger);
  sum = across_loss_block(sum * fast_exp2((own_largest - largest) * kLog2e), add);

  const float log_sum = logf(sum);
  const float per_sum = 1 / sum;
  const float scale = op.batch.scale * op.weight * op.weight_of(r);
  const float of_others = op.smoothed(/*is_label=*/false);
  const float of_label = op.smoothed(/*is_label=*/true);
  float loss = 0;
  int answer = classes;  // the first of the largest
  for_each_eight<kIsBf16>(op.logits, [&](int c, const Floats<8>& z) {
    Floats<8> target;
    for (int k = 0; k < 8; ++k) target[k] = c + k == label ? of_label : of_others;
    if (is_soft) {
      const Packed<8> soft = load_packed<8>(op.labels.data, r * op.labels.stride + c, false);
      for (int k = 0; k < 8; ++k) target[k] = soft[k];
    }
    Floats<8> gradient{};
    for (int k = 0; k < 8; ++k) {
      if (c + k >= classes) continue;
      loss += target[k] * (largest - z[k] + log_sum);
      gradient[k] = scale * (fast_exp2((z[k] - largest) * kLog2e) * per_sum - target[k]);
    }
    store_gradient(c, gradient);
    for (int k = 0; !op.total && k < 8; ++k) answer = z[k] == largest ? min(answer, c + k) : answer;
  });
  loss = across_loss_block(loss, add);
  const bool is_right = !op.total && across_loss_block(-answer, larger) == -label;
  if (threadIdx.x == 0) of_rows[r] = {op.weight_of(r) * loss, is_right ? 1.0F : 0.0F};
}

struct SumOfRowLosses : Loss {
  const Terms* of_rows;

  __device__ Sums row(int r, Warp lanes) const {
    return lanes.first == 0 ? Sums{of_rows[r].first, of_rows[r].second} : Sums();
  }
};

// With few classes, a warp for each row does better. A float must hold a class's number.
inline bool suits_tuned(const Loss& op) {
  return op.criterion.kind == Criterion::cross_entropy && op.logits.cols() > 256 &&
         op.logits.cols() <= 1 << 24 && op.logits.is_aligned() &&
         (op.labels.type != Tensor::f32 || op.labels.is_aligned()) &&
         op.logits.rows() * sizeof(Terms) <= kWorkspaceBytes;
}

inline void run_tuned(const GpuLoops& on, const Loss& op) {
  auto* of_rows = static_cast<Terms*>(on.blas->workspace());
  const bool is_bf16 = op.logits.type == Tensor::bf16;
  if (op.logits.rows() > 0) {
    launch_tuned(is_bf16 ? cross_entropy_kernel<true> : cross_entropy_kernel<false>,
                 static_cast<unsigned>(op.logits.rows()), kLossThreads, 0, on.stream, op, of_rows);
  }
  on.total(op.logits, SumOfRowLosses{op, of_rows});
}

}  // namespace ddp::cuda

// Fused attention's forward, in which the scores never leave the registers. A block of four warps
// takes some queries of one head, and a running softmax follows their scores as the keys go by.
#pragma once

#include "cuda/mma.cuh"
#include "engine/core/fast_math.h"

namespace ddp::cuda {

constexpr int kTile = FusedAttention::kTile;  // keys or queries that are fetched at once
constexpr int kForwardThreads = 128;

// Each of a warp's loads from shared memory serves so many times 16 rows, as registers allow.
template <int kSize>
constexpr int kStackFor = kSize <= 64 ? 2 : 1;

template <int kSize>
constexpr float kScoreScale = kSize == 32   ? 0.1767766953F
                              : kSize == 64 ? 0.125F
                                            : 0.08838834765F;
template <int kSize>
constexpr float kToLog2 = kScoreScale<kSize>* kLog2e;

struct AttentionJob {
  template <class Either>
  AttentionJob(const Either& op, const Tensor& result)
      : heads(op.heads),
        tokens(op.mask.tokens_of(result)),
        mask(op.mask),
        threshold(op.mask.threshold()),
        y(result),
        log_sums(op.fused.log_sums[0]),
        dropped(op.fused.dropped.template as<uint32_t>()) {
    const Qkv all = op.x.head(0, result.cols());
    q = Bf16Rows(all.q);
    k = Bf16Rows(all.k);
    v = Bf16Rows(all.v);
  }

  DDP_DEVICE int padded() const { return FusedAttention::padded(tokens); }

  // 128 words for a tile of queries and one of keys. Query 16 w + 8 r + g and key
  // 16 j + 8 n + 2 t + e have bit 8 j + 4 e + 2 n + r of word 32 w + 8 t + g. So no lane needs
  // another's help to write its bits. `index` is sample x heads + head.
  DDP_DEVICE uint32_t* dropped_at(int64_t index, int query, int key) const {
    return dropped + (index * padded() + query / kTile * kTile) * (padded() / 32) +
           key / kTile * 128;
  }

  int heads, tokens;  // the most that a sample has
  AttentionMask mask;
  uint32_t threshold;
  Bf16Rows q, k, v, y;
  float* log_sums;
  uint32_t* dropped;
};

// Of 16 queries, of which a lane has two. The powers are 2^(score - shift).
template <int kSize, bool kDrops>
struct RunningSoftmax {
  int query;  // the lane's first
  uint32_t draw[2];
  float shift[2] = {-INFINITY, -INFINITY};
  float sum[2] = {};

  DDP_DEVICE void start(const AttentionJob& job, int sample, int head, int first) {
    query = first + quad();
    if (!kDrops) return;
    // Without the shuffles, ptxas saves registers by working the draws out again in the loop.
    const uint32_t own = job.mask.draw(sample, head * job.tokens + first + lane() % 16);
    DDP_UNROLL for (int r = 0; r < 2; ++r) draw[r] = __shfl_sync(kAllLanes, own, quad() + 8 * r);
  }

  // Each of the following takes the scores of the 32 keys from `key` on.
  DDP_DEVICE void hide_unseen(const AttentionJob& job, float (&s)[16], int key, int keys) const {
    DDP_UNROLL for (int i = 0; i < 16; ++i) {
      if (col_of(i) >= job.mask.seen(keys, query + 8 * row_of(i) + 1) - key - pair())
        s[i] = -INFINITY;
    }
  }

  // The shift need not be the maximum. It stays until a power would pass 2^8, which is rare.
  DDP_DEVICE bool needs_raising(const float (&s)[16], float (&top)[2]) const {
    DDP_UNROLL for (int i = 0; i < 16; ++i) {
      top[row_of(i)] = i == 0 || i == 2 ? s[i] : fmaxf(top[row_of(i)], s[i]);
    }
    return (top[0] * kToLog2<kSize> - shift[0] > 8) | (top[1] * kToLog2<kSize> - shift[1] > 8);
  }

  template <int kSums>
  DDP_DEVICE void raise(const float (&top)[2], float (&y)[kSums]) {
    DDP_UNROLL for (int r = 0; r < 2; ++r) {
      const float raised = fmaxf(shift[r], max_over_quad(top[r]) * kToLog2<kSize>);
      const float factor = fast_exp2(shift[r] - raised);
      shift[r] = raised;
      sum[r] *= factor;
      DDP_UNROLL for (int i = 0; i < kSums; ++i) y[i] *= row_of(i) == r ? factor : 1;
    }
  }

  // Turns the scores into their powers, after dropout. Returns 16 bits for dropped_at().
  DDP_DEVICE uint32_t exponentiate(const AttentionJob& job, float (&s)[16], int key) {
    uint32_t bits = 0;
    DDP_UNROLL for (int i = 0; i < 16; ++i) {
      const int r = row_of(i);
      s[i] = fast_exp2(s[i] * kToLog2<kSize> - shift[r]);
      sum[r] += s[i];
      if (kDrops && AttentionMask::hash(draw[r], key + pair() + col_of(i)) < job.threshold) {
        s[i] = 0;
        bits += 1 << (i / 8 * 8 + i % 2 * 4 + i / 4 % 2 * 2 + r);
      }
    }
    return bits;
  }

  // Leaves the logarithms of the sums in memory and in `shift`, and in `sum` what scales y.
  DDP_DEVICE void finish(const AttentionJob& job, int64_t index, int rows, int keys) {
    DDP_UNROLL for (int r = 0; r < 2; ++r) {
      const int row = query + 8 * r;
      sum[r] = sum_over_quad(sum[r]);
      shift[r] = row < rows && keys != 0 ? shift[r] + fast_log2(sum[r]) : 0;
      if (pair() == 0 && row < job.padded()) job.log_sums[index * job.padded() + row] = shift[r];
      sum[r] = keys != 0 ? fast_divide(1, sum[r] * (1 - job.mask.dropout)) : 0;
    }
  }
};

template <int kSize>
struct ForwardMemory {
  SharedRow<kSize> q[kTile * kStackFor<kSize>], k[2][kTile], v[2][kTile];
};

// Where the keys end that a warp has to do with.
struct KeyRange {
  int real;      // the rest is padding
  int of_block;  // no query of the block sees a later one
  int of_warp;   // nor does any of the warp's
  int unmasked;  // all of the warp's queries see those before
};

// Calls start() once the queries have arrived. Then calls step(is_masked, k, v, key) for every 32
// keys, while it fetches the next tile. The grid is (blocks of queries, heads, samples).
template <int kSize, class Start, class Step>
DDP_DEVICE void sweep_keys(const AttentionJob& job, int64_t origin, KeyRange end, Start start,
                           Step step) {
  auto& shared = dynamic_shared_memory<ForwardMemory<kSize>>();
  const auto fetch = [&](int key) {
    const int64_t row = origin + key;
    const int col = blockIdx.y * kSize;
    copy_rows<kTile, kForwardThreads>(shared.k[key / kTile % 2], job.k.from(row, col),
                                      end.real - key);
    copy_rows<kTile, kForwardThreads>(shared.v[key / kTile % 2], job.v.from(row, col),
                                      end.real - key);
  };
  fetch(0);
  await_copies();
  __syncthreads();
  start();
  for (int first = 0; first < end.of_block; first += kTile) {
    const bool has_next = first + kTile < end.of_block;
    if (has_next) fetch(first + kTile);
    SharedRow<kSize>* k = shared.k[first / kTile % 2];
    SharedRow<kSize>* v = shared.v[first / kTile % 2];
    int at = 0;
    DDP_ROLLED for (; at < kTile && first + at + 32 <= min(end.unmasked, end.of_warp); at += 32) {
      step(false, k + at, v + at, first + at);
    }
    DDP_ROLLED for (; at < kTile && first + at < end.of_warp; at += 32) {
      step(true, k + at, v + at, first + at);
    }
    if (!has_next) continue;
    await_copies();
    __syncthreads();
  }
}

// y += p v, over 32 keys.
template <int kStack, int kSums, int kPitch>
DDP_DEVICE void add_values(float (&y)[kStack][kSums], const float (&p)[kStack][16],
                           uint16_t (*v)[kPitch]) {
  DDP_UNROLL for (int key = 0; key < 32; key += 16) {
    uint32_t rounded[kStack][4];
    to_operand(rounded, p, key);
    add_ab(y, rounded, v + key);
  }
}

template <int kSize, bool kDrops>
__global__ void __launch_bounds__(kForwardThreads, 3) attention_kernel(AttentionJob job) {
  if (!has_bf16_instructions()) return;
  constexpr int kStack = kStackFor<kSize>;
  auto& shared = dynamic_shared_memory<ForwardMemory<kSize>>();
  const int sample = blockIdx.z;
  const int head = blockIdx.y;
  const int index = sample * job.heads + head;
  // Under a causal mask the last queries have most to do, so they start first.
  const int first = (job.mask.is_causal ? gridDim.x - 1 - blockIdx.x : blockIdx.x) * kTile * kStack;
  const int own = first + uniform_warp() * 16 * kStack;
  const int keys = job.mask.keys(sample, job.tokens);
  const int64_t origin = job.mask.first_row(sample, job.tokens);
  const int tokens = job.mask.rows(sample, job.tokens);
  if (first >= tokens) return;
  copy_rows<kTile * kStack, kForwardThreads>(shared.q, job.q.from(origin + first, head * kSize),
                                             tokens - first);
  RunningSoftmax<kSize, kDrops> rows[kStack];
  DDP_UNROLL for (int m = 0; m < kStack; ++m) rows[m].start(job, sample, head, own + 16 * m);
  auto* dropped = reinterpret_cast<uint16_t*>(job.dropped_at(index, own, 0) + own % kTile * 2 +
                                              4 * pair() + quad());
  uint32_t q[kSize / 16][kStack][4];
  float y[kStack][kSize / 2] = {};

  const auto step = [&](bool is_masked, SharedRow<kSize>* k, SharedRow<kSize>* v, int key) {
    float s[kStack][16] = {};
    add_abt(s, q, k);
    float top[kStack][2];
    bool needs_raising = false;
    DDP_UNROLL for (int m = 0; m < kStack; ++m) {
      if (is_masked) rows[m].hide_unseen(job, s[m], key, keys);
      needs_raising |= rows[m].needs_raising(s[m], top[m]);
    }
    if (__any_sync(kAllLanes, needs_raising)) {
      DDP_UNROLL for (int m = 0; m < kStack; ++m) rows[m].raise(top[m], y[m]);
    }
    DDP_UNROLL for (int m = 0; m < kStack; ++m) {
      const uint16_t bits = rows[m].exponentiate(job, s[m], key);
      if (kDrops) dropped[key / kTile * 256 + key / 32 % 2 + 64 * m] = bits;
    }
    add_values(y, s, v);
  };
  const KeyRange end{keys, job.mask.seen(keys, first + kTile * kStack),
                     own < tokens ? job.mask.seen(keys, own + 16 * kStack) : 0,
                     job.mask.seen(keys, own + 1)};
  sweep_keys<kSize>(
      job, origin, end, [&] { load_operands(q, shared.q + own - first); }, step);

  DDP_UNROLL for (int m = 0; m < kStack; ++m) {
    const int row = own + 16 * m;
    rows[m].finish(job, index, tokens, keys);
    store_rows(job.y.from(origin + row, head * kSize), tokens - row, y[m], rows[m].sum[0],
               rows[m].sum[1]);
  }
}

// Calls run(the head size, as a constant).
template <class Run>
void with_head_size(int size, const Run& run) {
  if (size == 32) run(std::integral_constant<int, 32>());
  if (size == 64) run(std::integral_constant<int, 64>());
  if (size == 128) run(std::integral_constant<int, 128>());
}

// For a kernel that calls sweep_keys(), and takes these arguments after the job.
template <int kSize, class Kernel, class... Arguments>
void launch_forward(cudaStream_t stream, Kernel kernel, const Attention& op,
                    Arguments... arguments) {
  if (op.y.count() == 0) return;
  const dim3 grid(blocks_for(op.mask.tokens_of(op.y), kTile * kStackFor<kSize>), op.heads,
                  op.mask.count_of(op.y));
  launch_tuned(kernel, grid, kForwardThreads, sizeof(ForwardMemory<kSize>), stream,
               AttentionJob(op, op.y), arguments...);
}

}  // namespace ddp::cuda

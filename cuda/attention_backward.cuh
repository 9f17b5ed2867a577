// Fused attention's backward. A block owns a whole head, so nothing is added atomically, and every
// run gives the same bits. It goes through the keys in passes. In each, a warp keeps dk and dv of
// its keys in registers while the queries go by in tiles. After a tile the first four warps make
// its dq, while the last four prepare the next. Between passes, dq waits in global memory.
#pragma once

#include "cuda/attention.cuh"

namespace ddp::cuda {

// A rule is backward's step from a probability `p` and its gradient `d` to what multiplies v, and
// to the score's gradient. Both still lack their gains. `mean` is the row's dy . y, which is the
// mean of d under the probabilities, over the score gain.
struct PlainRule {
  static constexpr bool kDrops = false;
  float value_gain = 1;
  float score_gain = 1;

  DDP_DEVICE void start() {}
  DDP_DEVICE void operator()(float& p, float& d, float mean, bool /*is_dropped*/) const {
    d = p * (d - mean);
  }
  // All the block's threads call it last. `spare` has a float of shared memory for each warp.
  DDP_DEVICE void finish(int64_t /*index*/, float* /*spare*/) const {}
};

struct DropoutRule : PlainRule {
  static constexpr bool kDrops = true;

  explicit DropoutRule(float dropout) { value_gain = score_gain = 1 / (1 - dropout); }
  DDP_DEVICE void operator()(float& p, float& d, float mean, bool is_dropped) const {
    const float undropped = p * mean;
    p = is_dropped ? 0 : p;
    d = p * d - undropped;
  }
};

struct AttentionBackwardJob : AttentionJob {
  explicit AttentionBackwardJob(const AttentionBackward& op)
      : AttentionJob(op, op.y), dy(op.dy), partial_dq(op.partial_dq.as<float4>()) {
    const Qkv all = op.dx.head(0, op.dy.cols());
    dq = Bf16Rows(all.q);
    dk = Bf16Rows(all.k);
    dv = Bf16Rows(all.v);
  }

  Bf16Rows dy, dq, dk, dv;
  float4* partial_dq;
  int samples_in_wave = 0;  // that the GPU works on at once
};

template <int kSize, int kKeys>
struct BackwardMemory {
  SharedRow<kSize> k[kKeys], v[kKeys], q[2][kTile], dy[2][kTile], y[kTile];
  SharedRow<kTile> ds[kKeys];  // the scores' gradient, transposed
  float log_sums[2][kTile], means[kTile];
  uint32_t dropped[2][kKeys * 2];
};

// One pass of a block, over the keys from `first` on. The grid is (heads, samples).
template <int kSize, int kStack, int kBlockWarps, class Rule>
class BackwardPass {
 public:
  static constexpr int kWarpKeys = 16 * kStack;
  static constexpr int kKeys = kWarpKeys * kBlockWarps;
  using Memory = BackwardMemory<kSize, kKeys>;

  DDP_DEVICE BackwardPass(const AttentionBackwardJob& job, Rule& rule, int warp, int keys,
                          int first)
      : job_(job),
        rule_(rule),
        warp_(warp),
        keys_(keys),
        first_(first),
        origin_(job.mask.first_row(blockIdx.y, job.tokens)),
        rows_(job.mask.rows(blockIdx.y, job.tokens)) {}

  DDP_DEVICE void run() {
    __syncthreads();
    if (tiles() > 0) {
      if (share() >= 0) fetch_queries(0);
      copy_rows<kWarpKeys, kLanes>(shared().k + slot(), at(job_.k, own()), keys_ - own());
      copy_rows<kWarpKeys, kLanes>(shared().v + slot(), at(job_.v, own()), keys_ - own());
    }
    prepare(0);
    for (int tile = 0; tile < tiles(); ++tile) {
      __syncthreads();
      if (own() / 32 * 32 < keys_) take_queries(tile);  // dq takes 32 keys at a time
      __syncthreads();
      if (share() >= 0) prepare(tile + 1);
      if (warp_ < 4) add_to_dq(query_of(tile));
    }
    store_dk_and_dv();
  }

 private:
  DDP_DEVICE static Memory& shared() { return dynamic_shared_memory<Memory>(); }
  DDP_DEVICE int64_t index() const { return blockIdx.y * job_.heads + blockIdx.x; }
  DDP_DEVICE Bf16Rows at(Bf16Rows all, int token) const {
    return all.from(origin_ + token, blockIdx.x * kSize);
  }

  // The warp's first key: within the pass, and within the sample.
  DDP_DEVICE int slot() const { return kWarpKeys * warp_; }
  DDP_DEVICE int own() const { return first_ + slot(); }
  // The first of the 16 queries of a tile that the warp prepares, or negative.
  DDP_DEVICE int share() const { return 16 * (warp_ + 4 - kBlockWarps); }

  DDP_DEVICE int query_of(int tile) const {
    return (job_.mask.is_causal ? first_ : 0) + kTile * tile;
  }
  DDP_DEVICE int tiles() const {
    return first_ < max(keys_, 1) ? (rows_ + kTile - 1 - query_of(0)) / kTile : 0;
  }

  DDP_DEVICE void fetch_queries(int tile) const {
    const int query = query_of(tile);
    const int row = query + share();
    const int stage = tile % 2;
    copy_rows<16, kLanes>(shared().q[stage] + share(), at(job_.q, row), rows_ - row);
    copy_rows<16, kLanes>(shared().dy[stage] + share(), at(job_.dy, row), rows_ - row);
    copy_rows<16, kLanes>(shared().y + share(), at(job_.y, row), rows_ - row);
    const int i = threadIdx.x % 128 * 4;
    if (i < kTile) {
      copy_async(shared().log_sums[stage] + i, job_.log_sums + index() * job_.padded() + query + i,
                 true);
    }
    if (Rule::kDrops && i < 2 * kKeys) {
      copy_async(shared().dropped[stage] + i, job_.dropped_at(index(), query, first_) + i,
                 first_ + i / 128 * kTile < keys_);
    }
  }

  // The means are the diagonal of dy y^T. Each warp needs only the rows that it has fetched.
  DDP_DEVICE void prepare(int tile) const {
    await_copies();
    __syncwarp();
    if (share() < 0 || tile >= tiles()) return;
    uint32_t dy[kSize / 16][1][4];
    float products[1][8] = {};
    load_operands(dy, shared().dy[tile % 2] + share());
    add_abt(products, dy, shared().y + share());
    if (pair() == quad() / 2 * 2) {
      const bool is_odd = quad() % 2 != 0;
      const float scale = fast_divide(1, rule_.score_gain);
      shared().means[share() + quad()] = (is_odd ? products[0][1] : products[0][0]) * scale;
      shared().means[share() + quad() + 8] = (is_odd ? products[0][7] : products[0][6]) * scale;
    }
    __syncwarp();
    if (tile + 1 < tiles()) fetch_queries(tile + 1);
    if (tile == max(tiles() - 2, 0)) prefetch_next_pass();
  }

  // A pass starts by waiting for memory, so its rows are prefetched. After the last pass, that is
  // done for the block that runs here next.
  DDP_DEVICE void prefetch_next_pass() const {
    const bool is_last = first_ + kKeys >= keys_;
    const unsigned sample = blockIdx.y + (is_last ? job_.samples_in_wave : 0);
    const int from = is_last ? 0 : first_ + kKeys;
    if (sample >= gridDim.y) return;
    const int rows = min(kKeys, job_.mask.rows(sample, job_.tokens) - from);
    const int origin = job_.mask.first_row(sample, job_.tokens) + from;
    for (int r = threadIdx.x % 128; r < rows; r += 128) {
      const auto prefetch_row = [&](Bf16Rows all) {
        prefetch(all.from(origin + r, blockIdx.x * kSize).data);
      };
      prefetch_row(job_.k);
      prefetch_row(job_.v);
      if (!is_last || r >= kTile) continue;
      prefetch_row(job_.q);
      prefetch_row(job_.dy);
      prefetch_row(job_.y);
    }
  }

  // In steps of 32, or of 16 at the end and where the causal mask cuts through.
  DDP_DEVICE void take_queries(int tile) {
    const int query = query_of(tile);
    const int end = min(kTile, rows_ - query);
    const bool is_causal = job_.mask.is_causal;
    DDP_ROLLED for (int at = is_causal ? max(0, own() / 32 * 32 - query) : 0; at < end;) {
      const bool is_edge = at + 16 >= end || (is_causal && query + at < own() + kWarpKeys);
      is_edge ? step<16>(tile, at) : step<32>(tile, at);
      at += is_edge ? 16 : 32;
    }
    // Padding is wiped here and in store_dk_and_dv(), which costs less than a mask.
    __syncwarp();
    if (lane() >= kWarpKeys || own() + lane() < keys_) return;
    DDP_UNROLL for (int c = 0; c < kTile; c += 8) {
      reinterpret_cast<uint4&>(shared().ds[slot() + lane()][c]) = {};
    }
  }

  // The scores are transposed, so that as they stand they are operands for dk and dv.
  template <int kQueries>
  DDP_DEVICE void step(int tile, int at) {
    const int stage = tile % 2;
    float p[kStack][kQueries / 2] = {};
    float d[kStack][kQueries / 2] = {};
    uint32_t own_rows[kSize / 16][kStack][4];
    load_operands(own_rows, shared().k + slot());
    add_abt(p, own_rows, shared().q[stage] + at);
    load_operands(own_rows, shared().v + slot());
    add_abt(d, own_rows, shared().dy[stage] + at);
    DDP_UNROLL for (int col = 0; col < kQueries; col += 16) {
      apply_rule(p, d, col, tile, at + col);
      uint32_t rounded[kStack][4];
      to_operand(rounded, p, col);
      add_ab(dv_, rounded, shared().dy[stage] + at + col);
      to_operand(rounded, d, col);
      DDP_UNROLL for (int i = 0; i < 4 * kStack; ++i) {
        uint16_t* row = shared().ds[slot() + i / 4 * 16 + i % 2 * 8 + quad()];
        reinterpret_cast<uint32_t&>(row[at + col + pair() + i % 4 / 2 * 8]) = rounded[i / 4][i % 4];
      }
      add_ab(dk_, rounded, shared().q[stage] + at + col);
    }
  }

  // To the 16 columns from `col` on, which are the tile's queries from `at` on.
  template <int kSums>
  DDP_DEVICE void apply_rule(float (&p)[kStack][kSums], float (&d)[kStack][kSums], int col,
                             int tile, int at) {
    const int stage = tile % 2;
    const int query = at + pair();
    uint2 words{};
    if (Rule::kDrops) {
      words = reinterpret_cast<uint2&>(
          shared().dropped[stage][slot() / kTile * 128 + 2 * at + quad() / 2 * 8 + pair()]);
    }
    DDP_UNROLL for (int i = 0; i < 8; ++i) {
      const bool is_odd = i % 2 != 0;
      const auto log_sums = reinterpret_cast<float2&>(shared().log_sums[stage][query + i / 4 * 8]);
      const auto means = reinterpret_cast<float2&>(shared().means[query + i / 4 * 8]);
      const uint32_t bits = (is_odd ? words.y : words.x) >> (slot() % kTile / 2 + quad() % 2 * 4);
      DDP_UNROLL for (int m = 0; m < kStack; ++m) {
        float& power = p[m][col / 2 + i];
        power = fast_exp2(power * kToLog2<kSize> - (is_odd ? log_sums.y : log_sums.x));
        const int key = own() + 16 * m + 8 * row_of(i) + quad();
        if (kSums == 8 && job_.mask.is_causal && key > query_of(tile) + query + col_of(i))
          power = 0;
        rule_(power, d[m][col / 2 + i], is_odd ? means.y : means.x,
              (bits >> (8 * m + 2 * row_of(i) + i / 4) & 1) != 0);
      }
    }
  }

  // A warp takes 32 of the tile's queries, and 32 of every 64 columns.
  DDP_DEVICE void add_to_dq(int query) const {
    const int row = query + warp_ % 2 * 32;
    const int seen = job_.mask.seen(keys_, row + 32) - first_;
    if (row >= rows_) return;
    DDP_ROLLED for (int col = warp_ / 2 * 32; col < kSize; col += 64) {
      float4* partial =
          job_.partial_dq + (index() * job_.padded() + row) * (kSize / 4) + col * 8 + lane();
      float4 so_far[8] = {};
      if (first_ > 0) {
        DDP_UNROLL for (int i = 0; i < 8; ++i) so_far[i] = partial[kLanes * i];
      }
      float dq[2][16] = {};
      _Pragma("unroll 4") for (int key = 0; key < min(seen, kKeys); key += 16) {
        uint32_t ds[2][4];
        load_transposed_matrices(ds[0], across_first(shared().ds + key, row - query));
        load_transposed_matrices(ds[1], across_first(shared().ds + key, row - query + 16));
        add_ab(dq, ds, shared().k + key, col);
      }
      DDP_UNROLL for (int i = 0; i < 8; ++i) {
        float* sums = dq[i / 4] + i % 4 * 4;
        sums[0] += so_far[i].x;
        sums[1] += so_far[i].y;
        sums[2] += so_far[i].z;
        sums[3] += so_far[i].w;
        so_far[i] = {sums[0], sums[1], sums[2], sums[3]};
      }
      if (seen > kKeys) {
        DDP_UNROLL for (int i = 0; i < 8; ++i) partial[kLanes * i] = so_far[i];
        continue;
      }
      const float gain = kScoreScale<kSize> * rule_.score_gain;
      DDP_UNROLL for (int r = 0; r < 32; r += 16) {
        store_rows(at(job_.dq, row + r).from(0, col), rows_ - row - r, dq[r / 16], gain, gain);
      }
    }
  }

  DDP_DEVICE void store_dk_and_dv() {
    DDP_UNROLL for (int m = 0; m < kStack; ++m) {
      const int key = own() + 16 * m;
      if (key + 16 > keys_) {
        DDP_UNROLL for (int i = 0; i < kSize / 2; ++i) {
          if (key + 8 * row_of(i) + quad() >= keys_) dk_[m][i] = dv_[m][i] = 0;
        }
      }
      const float gain = kScoreScale<kSize> * rule_.score_gain;
      store_rows(at(job_.dk, key), rows_ - key, dk_[m], gain, gain);
      store_rows(at(job_.dv, key), rows_ - key, dv_[m], rule_.value_gain, rule_.value_gain);
    }
  }

  const AttentionBackwardJob& job_;
  Rule& rule_;
  const int warp_, keys_, first_;
  const int origin_, rows_;  // of the sample
  float dk_[kStack][kSize / 2] = {};
  float dv_[kStack][kSize / 2] = {};
};

template <int kSize, int kStack, int kBlockWarps, class Rule>
__global__ void __launch_bounds__(kLanes* kBlockWarps, 8 / kBlockWarps)
    attention_backward_kernel(AttentionBackwardJob job, Rule rule) {
  if (!has_bf16_instructions()) return;
  using Pass = BackwardPass<kSize, kStack, kBlockWarps, Rule>;
  const int keys = job.mask.keys(blockIdx.y, job.tokens);
  const int warp = uniform_warp();
  rule.start();
  for (int first = 0; first < job.mask.rows(blockIdx.y, job.tokens); first += Pass::kKeys)
    Pass(job, rule, warp, keys, first).run();
  rule.finish(blockIdx.y * job.heads + blockIdx.x,
              dynamic_shared_memory<typename Pass::Memory>().means);
}

// With as many keys in a pass as the tokens fill and the GPU has room for. It goes by the tokens
// that the operation was recorded for, so that a proof on fewer tries the same kernel.
template <int kSize, int kStack = kStackFor<kSize>, int kBlockWarps = kSize == 32 ? 4 : 8,
          class Rule>
void launch_backward(cudaStream_t stream, GpuSize gpu, const AttentionBackward& op, Rule rule) {
  constexpr int kKeys = 16 * kStack * kBlockWarps;
  constexpr size_t kBytes = sizeof(BackwardMemory<kSize, kKeys>);
  if constexpr (kKeys > kTile && kSize != 32) {
    if (kBytes > gpu.shared_bytes || op.fused.log_sums.cols() <= kKeys / 2)
      return launch_backward < kSize, kBlockWarps == 8 ? kStack : 1, 4 > (stream, gpu, op, rule);
  }
  if (op.dy.count() == 0) return;
  AttentionBackwardJob job(op);
  job.samples_in_wave = blocks_for(gpu.multiprocessors * 8 / kBlockWarps, op.heads);
  launch_tuned(attention_backward_kernel<kSize, kStack, kBlockWarps, Rule>,
               dim3(op.heads, op.mask.count_of(op.dy)), kLanes * kBlockWarps, kBytes, stream, job,
               rule);
}

}  // namespace ddp::cuda

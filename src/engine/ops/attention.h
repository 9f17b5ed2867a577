// Multi-head attention, as F.scaled_dot_product_attention. For each sample and head,
//   y = dropout(softmax(q k^T / sqrt(head size))) v.
// Backward works the probabilities out again, so nothing of tokens x tokens is kept for it.
#pragma once

#include "engine/core/random.h"
#include "engine/ops/linear.h"

namespace ddp {

// Three tensors of (count, tokens, heads x head size), or their gradients.
struct Qkv {
  Tensor q, k, v;
  int spacing = 0;  // if they lie side by side in one tensor, the columns from each to the next

  Qkv head(int h, int size) const {
    return {q.columns(h * size, size), k.columns(spacing + h * size, size),
            v.columns(2 * spacing + h * size, size)};
  }
};

// Which keys a query attends to.
struct AttentionMask {
  MicroBatch batch{};
  Tensor lengths{};  // (count, 1), optional: the keys from there on are padding
  float dropout = 0;
  uint64_t seed = 0;
  int64_t first_unit = 0;  // see DropoutMask. Here a unit is a query of a head
  bool is_causal = false;  // no query sees a later token
  Tensor offsets{};        // (count, 1), if the tokens are packed: see packing.h. It needs lengths
  int longest = 0;         // and the most tokens that a sample has

  void declare(Signature& op) {
    op.reads(batch, lengths, offsets)
        .includes(dropout != 0, "Dropout")
        .includes(is_causal, "Causal");
  }

  // The samples of y, and the tokens that each would have with padding.
  int count_of(const Tensor& y) const { return offsets ? offsets.count() : y.count(); }
  int tokens_of(const Tensor& y) const { return offsets ? longest : y.area(); }

  // A sample's first row, and how many it has.
  DDP_ANYWHERE int first_row(int n, int tokens) const {
    return offsets ? offsets.as<int32_t>()[n] : n * tokens;
  }
  DDP_ANYWHERE int rows(int n, int tokens) const {
    return offsets ? lengths.as<int32_t>()[n] : tokens;
  }

  DDP_ANYWHERE int keys(int n, int tokens) const {
    return lengths ? lengths.as<int32_t>()[n] : tokens;
  }

  // How many of a sample's keys the queries before that one see.
  DDP_ANYWHERE int seen(int keys, int query) const {
    return is_causal && query < keys ? query : keys;
  }

  DDP_ANYWHERE uint32_t draw(int n, int unit) const {
    if (dropout == 0) return 0;
    return Random(seed, Purpose::dropout, batch.state->step)
        .bits((batch.sample(n) << 32) + first_unit + unit);
  }

  // It has 32 bits, so that SIMD code can work it out.
  DDP_ANYWHERE static uint32_t hash(uint32_t draw, int key) {
    uint32_t bits = draw + key * 0x9e3779b9U;
    bits = (bits ^ bits >> 16) * 0x7feb352dU;
    return (bits ^ bits >> 15) * 0x846ca68bU;
  }

  // Dropout's factor for one key. It is zero exactly where the hash is below threshold().
  DDP_ANYWHERE float kept(uint32_t draw, int key) const {
    const auto drawn = static_cast<float>(static_cast<int32_t>(hash(draw, key) >> 8));
    return static_cast<float>(drawn >= dropout * 0x1p24F) * (1 / (1 - dropout));
  }
  uint32_t threshold() const { return static_cast<uint32_t>(ceilf(dropout * 0x1p24F)) << 8; }
};

// Scratch memory for scores, (count, heads at once x tokens, tokens). The two may be the same.
struct Scores {
  Tensor fp32;     // as a product leaves them
  Tensor operand;  // as they go into the next product
};

// From scores to probabilities. In backward, also from their gradient to the scores'.
struct Softmax {
  AttentionMask mask;
  int first_head;
  Scores scores;
  Scores gradient{};  // optional

  DDP_ANYWHERE int tokens() const { return scores.fp32.cols(); }
  DDP_ANYWHERE int sample_of(int r) const { return r / scores.fp32.area(); }
  DDP_ANYWHERE int unit_of(int r) const { return first_head * tokens() + r % scores.fp32.area(); }
  DDP_ANYWHERE int keys_of(int r) const {
    return mask.seen(mask.keys(sample_of(r), tokens()), r % tokens() + 1);
  }

  // Leaves the row's powers in the scores, and returns their sum.
  template <class Lanes>
  DDP_ANYWHERE float exponentiate(int r, int keys, Lanes lanes) const {
    float* s = scores.fp32[r];
    float largest = -INFINITY;
    for (int c = lanes.first; c < keys; c += lanes.count) largest = s[c] > largest ? s[c] : largest;
    largest = lanes.max(largest);
    float sum = 0;
    for (int c = lanes.first; c < keys; c += lanes.count) {
      s[c] = expf(s[c] - largest);
      sum += s[c];
    }
    return lanes.sum(sum);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const int keys = keys_of(r);
    const uint32_t draw = mask.draw(sample_of(r), unit_of(r));
    const float sum = exponentiate(r, keys, lanes);
    const float* s = scores.fp32[r];
    float mean_gradient = 0;  // weighted by the probabilities
    for (int c = lanes.first; gradient.fp32 && c < keys; c += lanes.count)
      mean_gradient += s[c] * mask.kept(draw, c) * gradient.fp32[r][c];
    mean_gradient = lanes.sum(mean_gradient) / sum;
    for (int c = lanes.first; c < tokens(); c += lanes.count) {
      const float p = c < keys ? s[c] / sum : 0;
      const float kept = mask.kept(draw, c);
      scores.operand.set(r, c, p * kept);
      if (gradient.fp32)
        gradient.operand.set(r, c, p * (kept * gradient.fp32[r][c] - mean_gradient));
    }
  }
};

// How a backend runs attention, which decides what memory the layer records for it.
enum class AttentionForm {
  head_by_head,  // the plain form, with one head's scores at a time
  batched,       // the same products, each for all heads at once
  tiled,         // a kernel that keeps the scores in memory of its own
  fused,         // the same, but forward leaves something for backward
};

// What the fused kernels keep. Their tiles have 64 tokens, to which the tokens are padded here.
struct FusedAttention {
  static constexpr const char* kKernel = "FusedAttention";
  static constexpr int kTile = 64;

  Tensor log_sums;  // (count, 1, heads, padded): log2 of the sum of each query's powers
  Tensor dropped;   // (count, heads, padded, padded / 32), with dropout: a bit for each score

  DDP_ANYWHERE static int padded(int tokens) { return (tokens + kTile - 1) / kTile * kTile; }

  void declare(Signature& op, bool is_backward) {
    (is_backward ? op.reads(log_sums, dropped) : op.writes(log_sums, dropped))
        .as_scratch(log_sums, dropped);
    if (log_sums) op.kernel = kKernel;
  }
};

// Zeroes the rows behind the last packed sample, which attention does not write.
struct ClearSurplus {
  AttentionMask mask;
  Qkv results;  // k and v are optional

  template <class Loops>
  void run(Loops& on) const {
    if (mask.offsets) on.rows(results.q.rows(), 1, *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const int last = mask.offsets.count() - 1;
    if (r < mask.first_row(last, 0) + mask.rows(last, 0)) return;
    for (int c = lanes.first; c < results.q.cols(); c += lanes.count) {
      results.q.set(r, c, 0);
      if (results.k) results.k.set(r, c, 0);
      if (results.v) results.v.set(r, c, 0);
    }
  }
};

// Up to four of attention's tensors, and a padded copy of each in which every one of so many heads
// is a sample. A library's batched product wants its matrices evenly spaced.
struct Restack {
  AttentionMask mask;
  int heads;
  bool to_stacked;
  int count;
  Tensor sides[4], stacked[4];

  template <class Loops>
  void run(Loops& on) const {
    on.rows(stacked[0].rows() / heads, count * sides[0].cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const int tokens = stacked[0].area();
    const int size = stacked[0].cols();
    const int side_row = mask.first_row(r / tokens, tokens) + r % tokens;
    const bool is_real = r % tokens < mask.rows(r / tokens, tokens);
    for (int c = lanes.first; c < heads * size; c += lanes.count) {
      const int line = (r / tokens * heads + c / size) * tokens + r % tokens;
      const auto copy = [&](const Tensor& side, const Tensor& stack) {
        if (to_stacked) stack.set(line, c % size, is_real ? side.at(side_row, c) : 0);
        if (!to_stacked && is_real) side.set(side_row, c, stack.at(line, c % size));
      };
      copy(sides[0], stacked[0]);
      if (count > 1) copy(sides[1], stacked[1]);
      if (count > 2) copy(sides[2], stacked[2]);
      if (count > 3) copy(sides[3], stacked[3]);
    }
  }
};

// A view of part of (count, parts x heads x tokens, cols), as (count x heads, tokens, cols).
inline Tensor heads_as_samples(Tensor all, int heads, int tokens, int part = 0) {
  all.shape[2] = tokens;
  return all.slice(part * all.count() * heads, all.count() * heads);
}

// The host runs an operation that was recorded without this scratch only to check a kernel against
// it.
template <class Loops>
Tensor scratch_or_temporary([[maybe_unused]] Loops& on, const Tensor& scratch,
                            [[maybe_unused]] std::initializer_list<int> shape) {
  if constexpr (std::is_same_v<Loops, HostLoops>) {
    if (!scratch) return on.temporary({nullptr, shape});
  }
  return scratch;
}

template <class Loops>
Scores scores_or_temporary(Loops& on, const Scores& scores, int count, int tokens) {
  const Tensor fp32 = scratch_or_temporary(on, scores.fp32, {count, tokens, tokens});
  return {fp32, scores.fp32 ? scores.operand : fp32};
}

// A variant of attention runs these two with replace(softmax), which gives its own row operation.
struct Attention {
  int heads;
  AttentionMask mask;
  Qkv x;
  Scores scores;
  Tensor y;          // (count, tokens, heads x head size)
  Tensor stacked{};  // if heads are batched or tokens packed: four parts, see Restack
  FusedAttention fused{};

  void declare(Signature& op) {
    mask.declare(op);
    op.reads(x.q, x.k, x.v)
        .writes(scores.fp32, scores.operand, stacked, y)
        .as_scratch(scores.fp32, scores.operand, stacked)
        .multiplies(2.0 * static_cast<double>(y.rows()) * mask.tokens_of(y) * y.cols(), x.q, x.k,
                    x.v, scores.operand, stacked, y);
    fused.declare(op, /*is_backward=*/false);
  }
  template <class Loops>
  void run(Loops& on) const {
    run(on, [](const Softmax& softmax) { return softmax; });
  }

  template <class Loops, class Replace>
  void run(Loops& on, const Replace& replace) const {
    const int size = y.cols() / heads;
    const int count = mask.count_of(y);
    const int tokens = mask.tokens_of(y);
    const Scores own = scores_or_temporary(on, scores, count, tokens);
    const int at_once = own.fp32.area() / tokens;
    const auto attend = [&](const Qkv& all, const Tensor& result) {
      for (int h = 0; h < heads; h += at_once) {
        const Qkv of = all.head(h, size);
        on.multiply({{of.q},
                     transposed(of.k),
                     heads_as_samples(own.fp32, at_once, tokens),
                     1 / sqrtf(size)});
        on.rows(own.fp32.rows(), tokens, replace(Softmax{mask, h, own}));
        on.multiply({{heads_as_samples(own.operand, at_once, tokens)},
                     {of.v},
                     result.columns(h * size, size)});
      }
    };
    if (!stacked && !mask.offsets) return attend(x, y);

    const Tensor stack = scratch_or_temporary(on, stacked, {count, 4 * tokens, y.cols()});
    const auto part = [&](int i) { return heads_as_samples(stack, at_once, tokens, i); };
    const Qkv all = x.head(0, y.cols());
    Restack{
        mask, at_once, /*to_stacked=*/true, 3, {all.q, all.k, all.v}, {part(0), part(1), part(2)}}
        .run(on);
    attend({part(0), part(1), part(2)}, part(3));
    Restack{mask, at_once, /*to_stacked=*/false, 1, {y}, {part(3)}}.run(on);
    surplus().run(on);
  }

  ClearSurplus surplus() const { return {mask, {y, {}, {}}}; }
};

struct AttentionBackward {
  int heads;
  AttentionMask mask;
  Qkv x;
  Scores scores, gradient;
  Tensor dy;
  Qkv dx;
  Tensor stacked{};  // seven parts

  // The fused kernel also needs forward's y, and a place where dq waits between its passes.
  FusedAttention fused{};
  Tensor y{};
  Tensor partial_dq{};  // (count, heads, padded tokens, head size)

  void declare(Signature& op) {
    mask.declare(op);
    op.reads(x.q, x.k, x.v, y, dy)
        .writes(scores.fp32, scores.operand, gradient.fp32, gradient.operand, stacked, partial_dq)
        .as_scratch(scores.fp32, scores.operand, gradient.fp32, gradient.operand, stacked,
                    partial_dq)
        .writes(dx.q, dx.k, dx.v)
        .multiplies(5.0 * static_cast<double>(dy.rows()) * mask.tokens_of(dy) * dy.cols(), x.q, x.k,
                    x.v, y, scores.operand, gradient.operand, stacked, dy, dx.q, dx.k, dx.v);
    fused.declare(op, /*is_backward=*/true);
  }
  template <class Loops>
  void run(Loops& on) const {
    run(on, [](const Softmax& softmax) { return softmax; });
  }

  template <class Loops, class Replace>
  void run(Loops& on, const Replace& replace) const {
    const int size = dy.cols() / heads;
    const int count = mask.count_of(dy);
    const int tokens = mask.tokens_of(dy);
    const float scale = 1 / sqrtf(size);
    const Scores p = scores_or_temporary(on, scores, count, tokens);
    const Scores ds = scores_or_temporary(on, gradient, count, tokens);
    const int at_once = p.fp32.area() / tokens;
    const auto matrices = [&](const Tensor& all) { return heads_as_samples(all, at_once, tokens); };
    const auto attend = [&](const Qkv& all, const Tensor& all_dy, const Qkv& all_dx) {
      for (int h = 0; h < heads; h += at_once) {
        const Qkv of = all.head(h, size);
        const Qkv to = all_dx.head(h, size);
        const Tensor own_dy = all_dy.columns(h * size, size);
        on.multiply({{of.q}, transposed(of.k), matrices(p.fp32), scale});
        on.multiply({{own_dy}, transposed(of.v), matrices(ds.fp32)});
        on.rows(p.fp32.rows(), tokens, replace(Softmax{mask, h, p, ds}));
        on.multiply({transposed(matrices(p.operand)), {own_dy}, to.v});
        on.multiply({{matrices(ds.operand)}, {of.k}, to.q, scale});
        on.multiply({transposed(matrices(ds.operand)), {of.q}, to.k, scale});
      }
    };
    if (!stacked && !mask.offsets) return attend(x, dy, dx);

    const Tensor stack = scratch_or_temporary(on, stacked, {count, 7 * tokens, dy.cols()});
    const auto part = [&](int i) { return heads_as_samples(stack, at_once, tokens, i); };
    const Qkv all = x.head(0, dy.cols());
    const Qkv to = dx.head(0, dy.cols());
    Restack{mask,
            at_once,
            /*to_stacked=*/true,
            4,
            {all.q, all.k, all.v, dy},
            {part(0), part(1), part(2), part(3)}}
        .run(on);
    attend({part(0), part(1), part(2)}, part(3), {part(4), part(5), part(6)});
    Restack{mask, at_once, /*to_stacked=*/false, 3, {to.q, to.k, to.v}, {part(4), part(5), part(6)}}
        .run(on);
    surplus().run(on);
  }

  ClearSurplus surplus() const { return {mask, dx.head(0, dy.cols())}; }
};

using AttentionOps = std::tuple<Attention, AttentionBackward>;

}  // namespace ddp

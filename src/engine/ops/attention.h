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

// Up to four tensors of (count, tokens, heads x size), and a copy of each in which every head is a
// sample. A library's batched product wants its matrices evenly spaced.
struct Restack {
  int heads;
  bool to_stacked;
  int count;
  Tensor sides[4], stacked[4];

  template <class Loops>
  void run(Loops& on) const {
    on.rows(sides[0].rows(), count * sides[0].cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const int tokens = sides[0].area();
    const int size = stacked[0].cols();
    for (int c = lanes.first; c < heads * size; c += lanes.count) {
      const int line = (r / tokens * heads + c / size) * tokens + r % tokens;
      const auto copy = [&](const Tensor& side, const Tensor& stack) {
        if (to_stacked) stack.set(line, c % size, side.at(r, c));
        if (!to_stacked) side.set(r, c, stack.at(line, c % size));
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

// The host runs an operation that was recorded without scores only to check a kernel against it.
template <class Loops>
Scores scores_or_temporary([[maybe_unused]] Loops& on, Scores scores,
                           [[maybe_unused]] const Tensor& y) {
  if constexpr (std::is_same_v<Loops, HostLoops>) {
    if (!scores.fp32)
      scores.fp32 = scores.operand = on.temporary({nullptr, {y.count(), y.area(), y.area()}});
  }
  return scores;
}

// A variant of attention runs these two with replace(softmax), which gives its own row operation.
struct Attention {
  int heads;
  AttentionMask mask;
  Qkv x;
  Scores scores;
  Tensor y;          // (count, tokens, heads x head size)
  Tensor stacked{};  // if the heads are batched: (count, 4 x heads x tokens, head size)
  FusedAttention fused{};

  void declare(Signature& op) {
    op.reads(mask.batch, mask.lengths, x.q, x.k, x.v)
        .writes(scores.fp32, scores.operand, stacked, y)
        .as_scratch(scores.fp32, scores.operand, stacked)
        .multiplies(2.0 * static_cast<double>(y.rows()) * y.area() * y.cols(), x.q, x.k, x.v,
                    scores.operand, stacked, y);
    fused.declare(op, /*is_backward=*/false);
  }
  template <class Loops>
  void run(Loops& on) const {
    run(on, [](const Softmax& softmax) { return softmax; });
  }

  template <class Loops, class Replace>
  void run(Loops& on, const Replace& replace) const {
    const int size = y.cols() / heads;
    const int tokens = y.area();
    const Scores own = scores_or_temporary(on, scores, y);
    const auto attend = [&](const Qkv& of, const Tensor& result, int first_head, int at_once) {
      on.multiply(
          {{of.q}, transposed(of.k), heads_as_samples(own.fp32, at_once, tokens), 1 / sqrtf(size)});
      on.rows(own.fp32.rows(), tokens, replace(Softmax{mask, first_head, own}));
      on.multiply({{heads_as_samples(own.operand, at_once, tokens)}, {of.v}, result});
    };
    for (int h = 0; !stacked && h < heads; ++h)
      attend(x.head(h, size), y.columns(h * size, size), h, 1);
    if (!stacked) return;

    const auto part = [&](int i) { return heads_as_samples(stacked, heads, tokens, i); };
    const Qkv all = x.head(0, y.cols());
    Restack{heads, true, 3, {all.q, all.k, all.v}, {part(0), part(1), part(2)}}.run(on);
    attend({part(0), part(1), part(2)}, part(3), 0, heads);
    Restack{heads, false, 1, {y}, {part(3)}}.run(on);
  }
};

struct AttentionBackward {
  int heads;
  AttentionMask mask;
  Qkv x;
  Scores scores, gradient;
  Tensor dy;
  Qkv dx;
  Tensor stacked{};  // if the heads are batched: (count, 7 x heads x tokens, head size)

  // The fused kernel also needs forward's y, and a place where dq waits between its passes.
  FusedAttention fused{};
  Tensor y{};
  Tensor partial_dq{};  // (count, heads, padded tokens, head size)

  void declare(Signature& op) {
    op.reads(mask.batch, mask.lengths, x.q, x.k, x.v, y, dy)
        .writes(scores.fp32, scores.operand, gradient.fp32, gradient.operand, stacked, partial_dq)
        .as_scratch(scores.fp32, scores.operand, gradient.fp32, gradient.operand, stacked,
                    partial_dq)
        .writes(dx.q, dx.k, dx.v)
        .multiplies(5.0 * static_cast<double>(dy.rows()) * dy.area() * dy.cols(), x.q, x.k, x.v, y,
                    scores.operand, gradient.operand, stacked, dy, dx.q, dx.k, dx.v);
    fused.declare(op, /*is_backward=*/true);
  }
  template <class Loops>
  void run(Loops& on) const {
    run(on, [](const Softmax& softmax) { return softmax; });
  }

  template <class Loops, class Replace>
  void run(Loops& on, const Replace& replace) const {
    const int size = dy.cols() / heads;
    const int tokens = dy.area();
    const float scale = 1 / sqrtf(size);
    const Scores p = scores_or_temporary(on, scores, dy);
    const Scores ds = scores_or_temporary(on, gradient, dy);
    const auto attend = [&](const Qkv& of, const Tensor& own_dy, const Qkv& to, int first_head,
                            int at_once) {
      const auto matrices = [&](const Tensor& all) {
        return heads_as_samples(all, at_once, tokens);
      };
      on.multiply({{of.q}, transposed(of.k), matrices(p.fp32), scale});
      on.multiply({{own_dy}, transposed(of.v), matrices(ds.fp32)});
      on.rows(p.fp32.rows(), tokens, replace(Softmax{mask, first_head, p, ds}));
      on.multiply({transposed(matrices(p.operand)), {own_dy}, to.v});
      on.multiply({{matrices(ds.operand)}, {of.k}, to.q, scale});
      on.multiply({transposed(matrices(ds.operand)), {of.q}, to.k, scale});
    };
    for (int h = 0; !stacked && h < heads; ++h)
      attend(x.head(h, size), dy.columns(h * size, size), dx.head(h, size), h, 1);
    if (!stacked) return;

    const auto part = [&](int i) { return heads_as_samples(stacked, heads, tokens, i); };
    const Qkv all = x.head(0, dy.cols());
    const Qkv to = dx.head(0, dy.cols());
    Restack{heads, true, 4, {all.q, all.k, all.v, dy}, {part(0), part(1), part(2), part(3)}}.run(
        on);
    attend({part(0), part(1), part(2)}, part(3), {part(4), part(5), part(6)}, 0, heads);
    Restack{heads, false, 3, {to.q, to.k, to.v}, {part(4), part(5), part(6)}}.run(on);
  }
};

using AttentionOps = std::tuple<Attention, AttentionBackward>;

}  // namespace ddp

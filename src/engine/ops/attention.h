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
  int spacing = 0;  // where they are one tensor, the columns from each to the next

  auto arguments() { return std::tie(q, k, v); }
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
  int64_t first_unit = 0;  // see Dropout. Here a unit is a query of a head

  auto arguments() { return std::tie(batch, lengths); }

  DDP_ANYWHERE int keys(int n, int tokens) const {
    return lengths ? lengths.as<int32_t>()[n] : tokens;
  }

  DDP_ANYWHERE uint32_t draw(int n, int unit) const {
    if (dropout == 0) return 0;
    return Random(seed, Purpose::dropout, batch.state->step)
        .bits((batch.sample(n) << 32) + first_unit + unit);
  }

  // Dropout's factor for one key. A hash in 32 bits, which vectors can work out.
  DDP_ANYWHERE float kept(uint32_t draw, int key) const {
    uint32_t bits = draw + key * 0x9e3779b9U;
    bits = (bits ^ bits >> 16) * 0x7feb352dU;
    bits = (bits ^ bits >> 15) * 0x846ca68bU;
    const bool is_kept = static_cast<float>(static_cast<int32_t>(bits >> 8)) >= dropout * 0x1p24F;
    return static_cast<float>(is_kept) * (1 / (1 - dropout));
  }
};

// One head's tokens x tokens, while the operation runs. In fp32 both are the same tensor.
struct Square {
  Tensor wide;    // in fp32, from a product
  Tensor factor;  // of q's type, for the next product

  auto arguments() { return std::tie(wide, factor); }
};

// From one head's scores to its probabilities. In backward, also from their gradient to the
// scores'.
struct Softmax {
  AttentionMask mask;
  int head;
  Square scores;
  Square gradient{};  // optional

  // Leaves the row's powers in the scores, and returns their sum.
  template <class Lanes>
  DDP_ANYWHERE float exponentiate(int r, int keys, Lanes lanes) const {
    float* s = scores.wide[r];
    float largest = -INFINITY;
    for (int c = lanes.first; c < keys; c += lanes.count) largest = s[c] > largest ? s[c] : largest;
    largest = lanes.max(largest);
    float sum = 0;
    for (int c = lanes.first; c < keys; c += lanes.count) sum += s[c] = expf(s[c] - largest);
    return lanes.sum(sum);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const int tokens = scores.wide.cols();
    const int keys = mask.keys(r / tokens, tokens);
    const uint32_t draw = mask.draw(r / tokens, head * tokens + r % tokens);
    const float sum = exponentiate(r, keys, lanes);
    const float* s = scores.wide[r];
    float level = 0;  // the mean of the gradient, weighted by the probabilities
    for (int c = lanes.first; gradient.wide && c < keys; c += lanes.count)
      level += s[c] * mask.kept(draw, c) * gradient.wide[r][c];
    level = lanes.sum(level) / sum;
    for (int c = lanes.first; c < tokens; c += lanes.count) {
      const float p = c < keys ? s[c] / sum : 0;
      const float kept = mask.kept(draw, c);
      scores.factor.set(r, c, p * kept);
      if (gradient.wide) gradient.factor.set(r, c, p * (kept * gradient.wide[r][c] - level));
    }
  }
};

// Here and in backward, replace(softmax) may give another kind of row in the softmax's place.
struct Attention {
  int heads;
  AttentionMask mask;
  Qkv x;
  Square scores;
  Tensor y;  // (count, tokens, heads x head size)

  auto arguments() { return std::tie(mask, x, scores, y); }
  template <class Loops>
  void run(Loops& on) const {
    run(on, [](const Softmax& softmax) { return softmax; });
  }

  template <class Loops, class Replace>
  void run(Loops& on, const Replace& replace) const {
    const int size = y.cols() / heads;
    for (int h = 0; h < heads; ++h) {
      const Qkv own = x.head(h, size);
      on.multiply({{own.q}, transposed(own.k), scores.wide, 1 / sqrtf(size)});
      on.rows(y.rows(), y.area(), replace(Softmax{mask, h, scores}));
      on.multiply({{scores.factor}, {own.v}, y.columns(h * size, size)});
    }
  }
};

struct AttentionBackward {
  int heads;
  AttentionMask mask;
  Qkv x;
  Square scores, gradient;
  Tensor dy;
  Qkv dx;

  auto arguments() { return std::tie(mask, x, scores, gradient, dy, dx); }
  template <class Loops>
  void run(Loops& on) const {
    run(on, [](const Softmax& softmax) { return softmax; });
  }

  template <class Loops, class Replace>
  void run(Loops& on, const Replace& replace) const {
    const int size = dy.cols() / heads;
    const float scale = 1 / sqrtf(size);
    for (int h = 0; h < heads; ++h) {
      const Qkv own = x.head(h, size);
      const Qkv to = dx.head(h, size);
      const Tensor own_dy = dy.columns(h * size, size);
      on.multiply({{own.q}, transposed(own.k), scores.wide, scale});
      on.multiply({{own_dy}, transposed(own.v), gradient.wide});
      on.rows(dy.rows(), dy.area(), replace(Softmax{mask, h, scores, gradient}));
      on.multiply({transposed(scores.factor), {own_dy}, to.v});
      on.multiply({{gradient.factor}, {own.k}, to.q, scale});
      on.multiply({transposed(gradient.factor), {own.q}, to.k, scale});
    }
  }
};

using AttentionOps = std::tuple<Attention, AttentionBackward>;

}  // namespace ddp

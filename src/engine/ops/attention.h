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

  DDP_ANYWHERE int keys(int n, int tokens) const {
    return lengths ? lengths.as<int32_t>()[n] : tokens;
  }

  DDP_ANYWHERE uint32_t draw(int n, int unit) const {
    if (dropout == 0) return 0;
    return Random(seed, Purpose::dropout, batch.state->step)
        .bits((batch.sample(n) << 32) + first_unit + unit);
  }

  // Dropout's factor for one key. Its hash has 32 bits, so that SIMD code can work it out.
  DDP_ANYWHERE float kept(uint32_t draw, int key) const {
    uint32_t bits = draw + key * 0x9e3779b9U;
    bits = (bits ^ bits >> 16) * 0x7feb352dU;
    bits = (bits ^ bits >> 15) * 0x846ca68bU;
    const bool is_kept = static_cast<float>(static_cast<int32_t>(bits >> 8)) >= dropout * 0x1p24F;
    return static_cast<float>(is_kept) * (1 / (1 - dropout));
  }
};

// Scratch memory for one head's scores, (count, tokens, tokens). The two may be the same.
struct Scores {
  Tensor fp32;     // as a product leaves them
  Tensor operand;  // as they go into the next product
};

// From one head's scores to its probabilities. In backward, also from their gradient to the
// scores'.
struct Softmax {
  AttentionMask mask;
  int head;
  Scores scores;
  Scores gradient{};  // optional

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
    const int tokens = scores.fp32.cols();
    const int keys = mask.keys(r / tokens, tokens);
    const uint32_t draw = mask.draw(r / tokens, head * tokens + r % tokens);
    const float sum = exponentiate(r, keys, lanes);
    const float* s = scores.fp32[r];
    float mean_gradient = 0;  // weighted by the probabilities
    for (int c = lanes.first; gradient.fp32 && c < keys; c += lanes.count)
      mean_gradient += s[c] * mask.kept(draw, c) * gradient.fp32[r][c];
    mean_gradient = lanes.sum(mean_gradient) / sum;
    for (int c = lanes.first; c < tokens; c += lanes.count) {
      const float p = c < keys ? s[c] / sum : 0;
      const float kept = mask.kept(draw, c);
      scores.operand.set(r, c, p * kept);
      if (gradient.fp32)
        gradient.operand.set(r, c, p * (kept * gradient.fp32[r][c] - mean_gradient));
    }
  }
};

// A variant of attention runs these two with replace(softmax), which gives its own row operation.
struct Attention {
  int heads;
  AttentionMask mask;
  Qkv x;
  Scores scores;
  Tensor y;  // (count, tokens, heads x head size)

  void declare(Signature& op) {
    op.reads(mask.batch, mask.lengths, x.q, x.k, x.v)
        .writes(scores.fp32, scores.operand, y)
        .multiplies(2.0 * static_cast<double>(y.rows()) * y.area() * y.cols(), x.q, x.k, x.v,
                    scores.operand, y);
  }
  template <class Loops>
  void run(Loops& on) const {
    run(on, [](const Softmax& softmax) { return softmax; });
  }

  template <class Loops, class Replace>
  void run(Loops& on, const Replace& replace) const {
    const int size = y.cols() / heads;
    for (int h = 0; h < heads; ++h) {
      const Qkv own = x.head(h, size);
      on.multiply({{own.q}, transposed(own.k), scores.fp32, 1 / sqrtf(size)});
      on.rows(y.rows(), y.area(), replace(Softmax{mask, h, scores}));
      on.multiply({{scores.operand}, {own.v}, y.columns(h * size, size)});
    }
  }
};

struct AttentionBackward {
  int heads;
  AttentionMask mask;
  Qkv x;
  Scores scores, gradient;
  Tensor dy;
  Qkv dx;

  void declare(Signature& op) {
    op.reads(mask.batch, mask.lengths, x.q, x.k, x.v, dy)
        .writes(scores.fp32, scores.operand, gradient.fp32, gradient.operand, dx.q, dx.k, dx.v)
        .multiplies(5.0 * static_cast<double>(dy.rows()) * dy.area() * dy.cols(), x.q, x.k, x.v,
                    scores.operand, gradient.operand, dy, dx.q, dx.k, dx.v);
  }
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
      on.multiply({{own.q}, transposed(own.k), scores.fp32, scale});
      on.multiply({{own_dy}, transposed(own.v), gradient.fp32});
      on.rows(dy.rows(), dy.area(), replace(Softmax{mask, h, scores, gradient}));
      on.multiply({transposed(scores.operand), {own_dy}, to.v});
      on.multiply({{gradient.operand}, {own.k}, to.q, scale});
      on.multiply({transposed(gradient.operand), {own.q}, to.k, scale});
    }
  }
};

using AttentionOps = std::tuple<Attention, AttentionBackward>;

}  // namespace ddp

// The operations of a binarised transformer, simulated in floating point. Where forward is a step,
// backward takes the slope of something smooth in its place. Their parameters are one a column.
#pragma once

#include "engine/ops/attention.h"
#include "engine/ops/layer_norm.h"

namespace ddp {

// A NaN stays one, and shows that the run has diverged.
DDP_ANYWHERE inline float sign_of(float x) {
  return static_cast<float>(x > 0) - static_cast<float>(x < 0) + 0 * x;
}

// y = sign(x + move)
struct Sign {
  static constexpr int kParameters = 1;

  DDP_INLINE static float forward(float x, const float* move) { return sign_of(x + *move); }
  DDP_INLINE static float backward(float x, float dy, const float* move, float* dmove) {
    *dmove = dy * rectified(2 - 2 * fabsf(x + *move));
    return *dmove;
  }
};

// y = PReLU(x - move1) + move2
struct Rprelu {
  enum { kMove1, kSlope, kMove2, kParameters };

  DDP_INLINE static float forward(float x, const float* p) {
    const float z = x - p[kMove1];
    const float below = p[kSlope];
    return z * (z > 0 ? 1 : below) + p[kMove2];
  }
  DDP_INLINE static float backward(float x, float dy, const float* p, float* dp) {
    const float z = x - p[kMove1];
    const float below = p[kSlope];
    const float dx = dy * (z > 0 ? 1 : below);
    dp[kMove1] = -dx;
    dp[kSlope] = dy * -rectified(-z);
    dp[kMove2] = dy;
    return dx;
  }
};

// y = alpha x + move
struct LayerScale {
  enum { kAlpha, kMove, kParameters };

  DDP_INLINE static float forward(float x, const float* p) { return x * p[kAlpha] + p[kMove]; }
  DDP_INLINE static float backward(float x, float dy, const float* p, float* dp) {
    dp[kAlpha] = dy * x;
    dp[kMove] = dy;
    return dy * p[kAlpha];
  }
};

// For each row, y = mean |w| sign(w - mean w).
struct BinaryWeight {
  Tensor w, y;

  void declare(Signature& op) { op.reads(w).writes(y).takes(Signature::kAnyToFp32); }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(w.rows(), w.cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const PlainRow<Lanes> whole{lanes, w.cols()};
    const float mean = whole.mean([&](int c) { return w[r][c]; });
    const float scale = whole.mean([&](int c) { return fabsf(w[r][c]); });
    for (int c = lanes.first; c < w.cols(); c += lanes.count)
      y.set(r, c, scale * sign_of(w[r][c] - mean));
  }
};

// The gradient passes where the centred weight is within 1, and none goes through the scale.
struct BinaryWeightBackward {
  Tensor w, dy;
  Gradient dw;

  void declare(Signature& op) { op.reads(w, dy).writes(dw); }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(w.rows(), w.cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const PlainRow<Lanes> whole{lanes, w.cols()};
    const float mean = whole.mean([&](int c) { return w[r][c]; });
    const auto passed = [&](int c) { return fabsf(w[r][c] - mean) <= 1 ? dy[r][c] : 0; };
    const float mean_gradient = whole.mean(passed);
    for (int c = lanes.first; c < w.cols(); c += lanes.count)
      dw.put(r, c, passed(c) - mean_gradient);
  }
};

// Between a narrow tensor and one that is several times as wide: repeats x's columns, or adds them
// up. Each way is the other's backward.
struct Regroup {
  bool are_adjacent;  // the wide columns of one narrow column; else they are a narrow row apart
  float scale;
  Tensor x, y;

  void declare(Signature& op) { op.reads(x).writes(y).takes(Signature::kAnyType); }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(y.rows(), y.cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const bool widens = x.cols() < y.cols();
    const int narrow = widens ? x.cols() : y.cols();
    const int times = (widens ? y.cols() : x.cols()) / narrow;
    const auto wide = [&](int c, int j) { return are_adjacent ? c * times + j : j * narrow + c; };
    if (widens) {
      for (int j = 0; j < times; ++j) {
        for (int c = lanes.first; c < narrow; c += lanes.count)
          y.set(r, wide(c, j), scale * x.at(r, c));
      }
      return;
    }
    for (int c = lanes.first; c < narrow; c += lanes.count) {
      float sum = 0;
      for (int j = 0; j < times; ++j) sum += scale * x.at(r, wide(c, j));
      y.set(r, c, sum);
    }
  }
};

// In the softmax's place: each probability becomes `clip` or 0, whichever is nearer.
struct BinarySoftmax : Softmax {
  Tensor clip;     // (1)
  Tensor dclip{};  // in backward, (count, 1, heads, tokens): each row's part of its gradient

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const int tokens = scores.fp32.cols();
    const float step = clip[0][0];
    const float sum = exponentiate(r, tokens, lanes);
    float* p = scores.fp32[r];
    for (int c = lanes.first; c < tokens; c += lanes.count) p[c] /= sum;
    if (gradient.fp32) backward(r, lanes);
    for (int c = lanes.first; c < tokens; c += lanes.count)
      scores.operand.set(r, c, step * static_cast<float>(p[c] / step > 0.5F) + 0 * p[c]);
  }

  template <class Lanes>
  DDP_ANYWHERE void backward(int r, Lanes lanes) const {
    const int tokens = scores.fp32.cols();
    const float* p = scores.fp32[r];
    float* g = gradient.fp32[r];
    float to_clip = 0;
    float mean_gradient = 0;
    for (int c = lanes.first; c < tokens; c += lanes.count) {
      const float q = p[c] / clip[0][0];
      const auto inside = static_cast<float>(q >= 0) * static_cast<float>(q <= 1);
      to_clip += g[c] * (static_cast<float>(q > 0.5F) - inside * q);
      g[c] *= inside;
      mean_gradient += p[c] * g[c];
    }
    to_clip = lanes.sum(to_clip);
    mean_gradient = lanes.sum(mean_gradient);
    if (lanes.first == 0) dclip.pixel(sample_of(r), 0, 0)[unit_of(r)] = to_clip;
    for (int c = lanes.first; c < tokens; c += lanes.count)
      gradient.operand.set(r, c, p[c] * (g[c] - mean_gradient));
  }
};

struct BinaryAttention {
  Attention attention;
  Tensor clip;
  // For the fused backward, in y's place: what the probabilities up to `clip` make of v, unrounded.
  Tensor unrounded{};

  void declare(Signature& op) {
    attention.declare(op);
    op.reads(clip).writes(unrounded).as_scratch(unrounded).multiplies(0, unrounded);
  }
  template <class Loops>
  void run(Loops& on) const {
    attention.run(on, [&](const Softmax& softmax) { return BinarySoftmax{softmax, clip}; });
  }
};

struct BinaryAttentionBackward {
  AttentionBackward attention;
  Tensor clip;
  Tensor parts;  // of dclip: (count, 1, heads, tokens), of which the fused kernel fills one a head
  Gradient dclip;

  void declare(Signature& op) {
    attention.declare(op);
    op.reads(clip).writes(parts, dclip).as_scratch(parts);
  }
  template <class Loops>
  void run(Loops& on) const {
    attention.run(on, [&](const Softmax& softmax) { return BinarySoftmax{softmax, clip, parts}; });
    on.total(parts, *this);
  }

  template <class Lanes>
  DDP_ANYWHERE Sums row(int r, Lanes lanes) const {
    Sums sums;
    for (int c = lanes.first; c < parts.cols(); c += lanes.count) sums.first += parts[r][c];
    return sums;
  }
  DDP_ANYWHERE void finish(Sums sums) const { dclip.put(0, 0, sums.first); }
};

}  // namespace ddp

// The operations of a binarised transformer, simulated in floating point. Where forward is a step,
// backward takes the slope of something smooth in its place. Their parameters are one a column.
#pragma once

#include "engine/ops/attention.h"

namespace ddp {

// A NaN stays one, and shows that the run has diverged.
DDP_ANYWHERE inline float sign_of(float x) {
  return static_cast<float>(x > 0) - static_cast<float>(x < 0) + 0 * x;
}

// y = sign(x + move)
struct Sign {
  Tensor x, move, y;

  auto arguments() { return std::tie(x, move, y); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(y, *this);
  }
  DDP_ANYWHERE void element(int r, int c) const { y.set(r, c, sign_of(x.at(r, c) + move[0][c])); }
};

struct SignBackward {
  Tensor x, move, dy;
  Gradient dmove;
  Tensor dx;

  auto arguments() { return std::tie(x, move, dy, dmove, dx); }
  template <class Loops>
  void run(Loops& on) const {
    on.columns(x, *this);
  }
  DDP_ANYWHERE Terms terms(int r, int c) const {
    const float gradient = dy.at(r, c) * rectified(2 - 2 * fabsf(x.at(r, c) + move[0][c]));
    dx.set(r, c, gradient);
    return {gradient};
  }
  DDP_ANYWHERE void finish(int c, Sums sums) const { dmove.put(0, c, sums.first); }
};

template <class Lanes, class Term>
DDP_ANYWHERE float row_mean(int cols, Lanes lanes, const Term& term) {
  float sum = 0;
  for (int c = lanes.first; c < cols; c += lanes.count) sum += term(c);
  return lanes.sum(sum) / cols;
}

// For each row, y = mean |w| sign(w - mean w).
struct BinaryWeight {
  Tensor w, y;

  auto arguments() { return std::tie(w, y); }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(w.rows(), w.cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const float mean = row_mean(w.cols(), lanes, [&](int c) { return w[r][c]; });
    const float scale = row_mean(w.cols(), lanes, [&](int c) { return fabsf(w[r][c]); });
    for (int c = lanes.first; c < w.cols(); c += lanes.count)
      y[r][c] = scale * sign_of(w[r][c] - mean);
  }
};

// The gradient passes where the centred weight is within 1, and none goes through the scale.
struct BinaryWeightBackward {
  Tensor w, dy;
  Gradient dw;

  auto arguments() { return std::tie(w, dy, dw); }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(w.rows(), w.cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const float mean = row_mean(w.cols(), lanes, [&](int c) { return w[r][c]; });
    const auto passed = [&](int c) { return fabsf(w[r][c] - mean) <= 1 ? dy[r][c] : 0; };
    const float level = row_mean(w.cols(), lanes, passed);
    for (int c = lanes.first; c < w.cols(); c += lanes.count) dw.put(r, c, passed(c) - level);
  }
};

// y = PReLU(x - move1) + move2
struct Rprelu {
  Tensor x, move1, slope, move2, y;

  auto arguments() { return std::tie(x, move1, slope, move2, y); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(y, *this);
  }
  DDP_ANYWHERE void element(int r, int c) const {
    const float z = x.at(r, c) - move1[0][c];
    const float below = slope[0][c];
    y.set(r, c, z * (z > 0 ? 1 : below) + move2[0][c]);
  }
};

// move2's gradient is a ShiftBackward's.
struct RpreluBackward {
  Tensor x, move1, slope, dy;
  Gradient dmove1, dslope;
  Tensor dx;

  auto arguments() { return std::tie(x, move1, slope, dy, dmove1, dslope, dx); }
  template <class Loops>
  void run(Loops& on) const {
    on.columns(x, *this);
  }
  DDP_ANYWHERE Terms terms(int r, int c) const {
    const float z = x.at(r, c) - move1[0][c];
    const float below = slope[0][c];
    const float gradient = dy.at(r, c) * (z > 0 ? 1 : below);
    dx.set(r, c, gradient);
    return {-gradient, dy.at(r, c) * -rectified(-z)};
  }
  DDP_ANYWHERE void finish(int c, Sums sums) const {
    dmove1.put(0, c, sums.first);
    dslope.put(0, c, sums.second);
  }
};

// Of what is added to every row.
struct ShiftBackward {
  Tensor dy;
  Gradient dmove;

  auto arguments() { return std::tie(dy, dmove); }
  template <class Loops>
  void run(Loops& on) const {
    on.columns(dy, *this);
  }
  DDP_ANYWHERE Terms terms(int r, int c) const { return {dy.at(r, c)}; }
  DDP_ANYWHERE void finish(int c, Sums sums) const { dmove.put(0, c, sums.first); }
};

// y = alpha x + move
struct LayerScale {
  Tensor x, alpha, move, y;

  auto arguments() { return std::tie(x, alpha, move, y); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(y, *this);
  }
  DDP_ANYWHERE void element(int r, int c) const {
    y.set(r, c, x.at(r, c) * alpha[0][c] + move[0][c]);
  }
};

struct LayerScaleBackward {
  Tensor x, alpha, dy;
  Gradient dalpha, dmove;
  Tensor dx;

  auto arguments() { return std::tie(x, alpha, dy, dalpha, dmove, dx); }
  template <class Loops>
  void run(Loops& on) const {
    on.columns(x, *this);
  }
  DDP_ANYWHERE Terms terms(int r, int c) const {
    dx.set(r, c, dy.at(r, c) * alpha[0][c]);
    return {dy.at(r, c) * x.at(r, c), dy.at(r, c)};
  }
  DDP_ANYWHERE void finish(int c, Sums sums) const {
    dalpha.put(0, c, sums.first);
    dmove.put(0, c, sums.second);
  }
};

// Between a narrow tensor and one that is several times as wide: repeats x's columns, or adds them
// up. Each way is the other's backward.
struct Regroup {
  bool are_adjacent;  // the wide columns of one narrow column; else they are a narrow row apart
  float scale;
  Tensor x, y;

  auto arguments() { return std::tie(x, y); }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(y.rows(), y.cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const bool widens = x.cols() < y.cols();
    const int narrow = widens ? x.cols() : y.cols();
    const int times = (widens ? y.cols() : x.cols()) / narrow;
    for (int j = 0; j < times; ++j) {
      for (int c = lanes.first; c < narrow; c += lanes.count) {
        const int wide = are_adjacent ? c * times + j : j * narrow + c;
        widens ? y.set(r, wide, scale * x.at(r, c))
               : y.set(r, c, scale * x.at(r, wide) + (j > 0 ? y.at(r, c) : 0));
      }
    }
  }
};

// In the softmax's place: each probability becomes `clip` or 0, whichever is nearer.
struct BinarySoftmax : Softmax {
  Tensor clip;     // (1)
  Tensor dclip{};  // in backward, (count, tokens, heads): each row's part of its gradient

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const int tokens = scores.wide.cols();
    const float step = clip[0][0];
    const float sum = exponentiate(r, tokens, lanes);
    float* p = scores.wide[r];
    for (int c = lanes.first; c < tokens; c += lanes.count) p[c] /= sum;
    if (gradient.wide) backward(r, lanes);
    for (int c = lanes.first; c < tokens; c += lanes.count)
      scores.factor.set(r, c, step * static_cast<float>(p[c] / step > 0.5F) + 0 * p[c]);
  }

  template <class Lanes>
  DDP_ANYWHERE void backward(int r, Lanes lanes) const {
    const int tokens = scores.wide.cols();
    const float* p = scores.wide[r];
    float* g = gradient.wide[r];
    float to_clip = 0;
    float level = 0;
    for (int c = lanes.first; c < tokens; c += lanes.count) {
      const float q = p[c] / clip[0][0];
      const auto inside = static_cast<float>(q >= 0) * static_cast<float>(q <= 1);
      to_clip += g[c] * (static_cast<float>(q > 0.5F) - inside * q);
      level += p[c] * (g[c] *= inside);
    }
    to_clip = lanes.sum(to_clip);
    level = lanes.sum(level);
    if (lanes.first == 0) dclip[r][head] = to_clip;
    for (int c = lanes.first; c < tokens; c += lanes.count)
      gradient.factor.set(r, c, p[c] * (g[c] - level));
  }
};

struct BinaryAttention {
  Attention attention;
  Tensor clip;

  auto arguments() { return std::tie(attention, clip); }
  template <class Loops>
  void run(Loops& on) const {
    attention.run(on, [&](const Softmax& softmax) { return BinarySoftmax{softmax, clip}; });
  }
};

struct BinaryAttentionBackward {
  AttentionBackward attention;
  Tensor clip, parts;
  Gradient dclip;

  auto arguments() { return std::tie(attention, clip, parts, dclip); }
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

using BinaryOps = std::tuple<Sign, SignBackward, BinaryWeight, BinaryWeightBackward, Rprelu,
                             RpreluBackward, ShiftBackward, LayerScale, LayerScaleBackward, Regroup,
                             BinaryAttention, BinaryAttentionBackward>;

}  // namespace ddp

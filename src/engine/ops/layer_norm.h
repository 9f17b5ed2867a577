// Normalises each row by itself, as nn.LayerNorm over the last dimension.
#pragma once

#include "engine/core/fast_math.h"
#include "engine/ops/signature.h"

namespace ddp {

// A row's moments, and the arithmetic that goes by them: for the plain form, and as a stage of a
// chain. row.mean(term) is the mean of term(k) over the row.
struct alignas(8) Moments {
  float mean = 0;
  float scale = 0;  // 1 / std

  template <class Row, class X>
  DDP_INLINE static Moments of(Row& row, const X& x, float eps) {
    const float mean = row.mean(x);
    const float variance = row.mean([&](int k) { return (x(k) - mean) * (x(k) - mean); });
    return {mean, fast_rsqrt(variance + eps)};
  }

  DDP_INLINE float normalised(float x) const { return (x - mean) * scale; }

  // From the gradient of a normalised value to x's. `means` are those of the gradient, and of the
  // gradient times the normalised value.
  DDP_INLINE float input_gradient(float gradient, float x, Terms means) const {
    return scale * (gradient - means.first - means.second * normalised(x));
  }
};

// A row of the generic loops.
template <class Lanes>
struct PlainRow {
  Lanes lanes;
  int cols;

  template <class Term>
  DDP_ANYWHERE float mean(const Term& term) const {
    float sum = 0;
    for (int c = lanes.first; c < cols; c += lanes.count) sum += term(c);
    return lanes.sum(sum) / cols;
  }
};

struct LayerNorm {
  Tensor x;
  Tensor weight, bias;  // (cols)
  float eps;
  Tensor moments;  // (..., 2): each row's, for backward
  Tensor y;

  void declare(Signature& op) {
    op.reads(x, weight, bias).writes(moments, y).takes(Signature::kAnyToFp32);
  }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(x.rows(), x.cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const PlainRow<Lanes> whole{lanes, x.cols()};
    const float origin = x.at(r, 0);  // so that a large mean costs the sum no digits
    Moments own = Moments::of(
        whole, [&](int c) { return x.at(r, c) - origin; }, eps);
    own.mean += origin;
    if (lanes.first == 0) moments.as<Moments>()[r] = own;
    for (int c = lanes.first; c < x.cols(); c += lanes.count)
      y.set(r, c, own.normalised(x.at(r, c)) * weight[0][c] + bias[0][c]);
  }
};

struct LayerNormBackward {
  Tensor x, weight, moments, dy;
  Gradient dweight, dbias;
  Tensor dx;
  Tensor shortcut{};  // fused: the gradient of another use of x, which is added to dx

  void declare(Signature& op) {
    op.reads(x, weight, moments, dy, shortcut)
        .writes(dweight, dbias, dx)
        .takes(Signature::kAnyType)
        .includes(static_cast<bool>(shortcut), "Add");
  }
  template <class Loops>
  void run(Loops& on) const {
    on.columns(x, *this);
    on.rows(x.rows(), x.cols(), *this);
  }

  DDP_ANYWHERE Terms terms(int r, int c) const {
    return {dy.at(r, c), dy.at(r, c) * moments.as<Moments>()[r].normalised(x.at(r, c))};
  }
  DDP_ANYWHERE void finish(int c, Sums sums) const {
    dbias.put(0, c, sums.first);
    dweight.put(0, c, sums.second);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const PlainRow<Lanes> whole{lanes, x.cols()};
    const Moments own = moments.as<Moments>()[r];
    const auto gradient = [&](int c) { return dy.at(r, c) * weight[0][c]; };
    const Terms means{whole.mean(gradient),
                      whole.mean([&](int c) { return gradient(c) * own.normalised(x.at(r, c)); })};
    for (int c = lanes.first; c < x.cols(); c += lanes.count) {
      const float others = shortcut ? shortcut.at(r, c) : 0;
      dx.set(r, c, own.input_gradient(gradient(c), x.at(r, c), means) + others);
    }
  }
};

using LayerNormOps = std::tuple<LayerNorm, LayerNormBackward>;

}  // namespace ddp

// Normalises each row by itself, as nn.LayerNorm over the last dimension.
#pragma once

#include "engine/ops/signature.h"

namespace ddp {

struct LayerNorm {
  Tensor x;
  Tensor weight, bias;  // (cols)
  float eps;
  Tensor moments;  // (..., 2): each row's mean and 1 / std, for backward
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
    const int n = x.cols();
    float sum = 0;
    for (int c = lanes.first; c < n; c += lanes.count) sum += x.at(r, c) - x.at(r, 0);
    const float mean = x.at(r, 0) + lanes.sum(sum) / n;
    float squares = 0;
    for (int c = lanes.first; c < n; c += lanes.count)
      squares += (x.at(r, c) - mean) * (x.at(r, c) - mean);
    const float scale = 1 / sqrtf(lanes.sum(squares) / n + eps);
    for (int c = lanes.first; c < 2; c += lanes.count) moments[r][c] = c == 0 ? mean : scale;
    for (int c = lanes.first; c < n; c += lanes.count) {
      y.set(r, c, (x.at(r, c) - mean) * scale * weight[0][c] + bias[0][c]);
    }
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

  DDP_ANYWHERE float normalised(int r, int c) const {
    return (x.at(r, c) - moments[r][0]) * moments[r][1];
  }

  DDP_ANYWHERE Terms terms(int r, int c) const {
    return {dy.at(r, c), dy.at(r, c) * normalised(r, c)};
  }
  DDP_ANYWHERE void finish(int c, Sums sums) const {
    dbias.put(0, c, sums.first);
    dweight.put(0, c, sums.second);
  }

  // As in batch norm, but along the row.
  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    float sum_dy = 0;
    float sum_dy_x = 0;
    for (int c = lanes.first; c < x.cols(); c += lanes.count) {
      sum_dy += dy.at(r, c) * weight[0][c];
      sum_dy_x += dy.at(r, c) * weight[0][c] * normalised(r, c);
    }
    const float mean_dy = lanes.sum(sum_dy) / x.cols();
    const float mean_dy_x = lanes.sum(sum_dy_x) / x.cols();
    for (int c = lanes.first; c < x.cols(); c += lanes.count) {
      const float rest = dy.at(r, c) * weight[0][c] - mean_dy - mean_dy_x * normalised(r, c);
      dx.set(r, c, moments[r][1] * rest + (shortcut ? shortcut.at(r, c) : 0));
    }
  }
};

using LayerNormOps = std::tuple<LayerNorm, LayerNormBackward>;

}  // namespace ddp

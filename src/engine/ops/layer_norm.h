// Normalises each row by itself, as nn.LayerNorm over the last dimension.
#pragma once

#include "engine/ops/loops.h"

namespace ddp {

struct LayerNorm {
  Tensor x;
  Tensor weight, bias;  // (cols)
  float eps;
  Tensor moments;  // (..., 2): each row's mean and 1 / std, for backward
  Tensor y;

  auto arguments() { return std::tie(x, weight, bias, moments, y); }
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

  auto arguments() { return std::tie(x, weight, moments, dy, dweight, dbias, dx); }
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
    float level = 0;
    float slope = 0;
    for (int c = lanes.first; c < x.cols(); c += lanes.count) {
      level += dy.at(r, c) * weight[0][c];
      slope += dy.at(r, c) * weight[0][c] * normalised(r, c);
    }
    level = lanes.sum(level) / x.cols();
    slope = lanes.sum(slope) / x.cols();
    for (int c = lanes.first; c < x.cols(); c += lanes.count) {
      dx.set(r, c, moments[r][1] * (dy.at(r, c) * weight[0][c] - level - slope * normalised(r, c)));
    }
  }
};

using LayerNormOps = std::tuple<LayerNorm, LayerNormBackward>;

}  // namespace ddp

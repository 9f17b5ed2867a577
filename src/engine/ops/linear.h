#pragma once

#include "engine/ops/batch.h"

namespace ddp {

// y = x weight^T + bias
struct Linear {
  Tensor x;           // (..., in)
  Tensor weight;      // (out, in)
  Tensor bias;        // (out), optional
  Tensor y;           // (..., out)
  bool relu = false;  // fused

  auto arguments() { return std::tie(x, weight, bias, y); }
  void run(HostLoops& on) const;
};

struct LinearBackward {
  Tensor x, weight, bias, dy;
  Gradient dweight, dbias;  // the second is optional, or both
  Tensor dx;                // optional
  Tensor relu_y{};          // of a fused ReLU, through which dy goes first, maybe in place
  bool fused_sgd = false;   // then dweight and dbias are the parameters, and get -lr times theirs
  MicroBatch batch{};

  auto arguments() { return std::tie(x, weight, bias, dy, dweight, dbias, dx, relu_y, batch); }
  void run(HostLoops& on) const;

  DDP_ANYWHERE float gradient_scale() const { return fused_sgd ? -batch.state->lr : 1; }
};

// A factor of a matrix product.
struct Factor : Tensor {
  bool transposed = false;

  int inner() const { return transposed ? static_cast<int>(rows()) : cols(); }
};

inline Factor transposed(Tensor matrix) { return {matrix, true}; }

// c = scale a b for each sample, as torch.bmm. Each is (count, rows, cols).
struct Products {
  Factor a, b;
  Tensor c;
  float scale = 1;
};

using LinearOps = std::tuple<Linear, LinearBackward>;

}  // namespace ddp

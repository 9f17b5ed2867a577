#pragma once

#include "engine/core/random.h"
#include "engine/ops/signature.h"

namespace ddp {

// How a tensor is initialised.
struct Init {
  enum Kind { constant, uniform, normal, count };  // a count is saved as an integer
  Kind kind = constant;
  float size = 0;  // the value, the bound or the std

  // PyTorch's default for Linear and Conv2d.
  static Init for_fan_in(int count) { return {uniform, 1 / std::sqrt(static_cast<float>(count))}; }

  // Element i, in PyTorch's order.
  DDP_ANYWHERE float draw(const Random& random, uint64_t i) const {
    if (kind == constant || kind == count) return size;
    if (kind == uniform) return size * (2 * random.uniform(i) - 1);
    // Box and Muller's. In doubles, so that all maths libraries agree on the float.
    const double radius = std::sqrt(-2 * std::log(1.0 - random.uniform(2 * i)));
    return static_cast<float>(size * radius * std::cos(2 * M_PI * random.uniform(2 * i + 1)));
  }
};

struct DrawWeights {
  Init init;
  Random random;
  Tensor weights;      // filters have their channels last
  bool is_transposed;  // its rows are PyTorch's columns

  void declare(Signature& op) { op.writes(weights); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(weights, *this);
  }

  // In PyTorch's order.
  DDP_ANYWHERE int64_t index_of(int r, int c) const {
    const int taps = weights.rank == 4 ? weights.area() : 1;
    return is_transposed ? c * weights.rows() + r
                         : (int64_t{r / taps} * weights.cols() + c) * taps + r % taps;
  }
  DDP_ANYWHERE void element(int r, int c) const {
    weights[r][c] = init.draw(random, index_of(r, c));
  }
};

}  // namespace ddp

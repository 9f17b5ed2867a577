#pragma once

#include "engine/ops/window.h"

namespace ddp {

struct Conv {
  Window window;
  Tensor x;
  Tensor weight;  // (out, size, size, in)
  Tensor bias;    // (out), optional
  Tensor y;

  void declare(Signature& op) {
    op.reads(x, weight, bias)
        .writes(y)
        .multiplies(static_cast<double>(y.rows()) * static_cast<double>(weight.size()), x, weight,
                    y);
  }
  void run(HostLoops& on) const;
};

struct ConvBackward {
  Window window;
  Tensor x, weight, dy;
  Gradient dweight, dbias;  // the second is optional, or both
  Tensor dx;                // optional

  void declare(Signature& op) {
    const int products = (dx ? 1 : 0) + (dweight ? 1 : 0);
    op.reads(x, weight, dy)
        .writes(dweight, dbias, dx)
        .multiplies(products * static_cast<double>(dy.rows()) * static_cast<double>(weight.size()),
                    x, weight, dy, dweight, dx);
  }
  void run(HostLoops& on) const;
};

using ConvolutionOps = std::tuple<Conv, ConvBackward>;

}  // namespace ddp

#pragma once

#include "engine/ops/window.h"

namespace ddp {

struct Conv {
  Window window;
  Tensor x;
  Tensor weight;  // (out, size, size, in)
  Tensor bias;    // (out), optional
  Tensor y;

  auto arguments() { return std::tie(x, weight, bias, y); }
  void run(HostLoops& on) const;
};

struct ConvBackward {
  Window window;
  Tensor x, weight, dy;
  Gradient dweight, dbias;  // the second is optional, or both
  Tensor dx;                // optional

  auto arguments() { return std::tie(x, weight, dy, dweight, dbias, dx); }
  void run(HostLoops& on) const;
};

using ConvolutionOps = std::tuple<Conv, ConvBackward>;

}  // namespace ddp

// The one fusion that only the GPU backend makes.
#pragma once

#include "engine/ops/op_list.h"

namespace ddp::cuda {

// The last layer, from its input through the loss to that input's gradient.
struct Head {
  using IsFusion = void;
  Linear forward;
  Loss loss;
  LinearBackward backward;

  void declare(Signature& op) {
    forward.declare(op);
    loss.declare(op);
    backward.declare(op);
  }
};

constexpr int kMostHeadClasses = 256;  // whose sums for each block fit in Scratch::parts

void fuse_heads(OpList& list);

}  // namespace ddp::cuda

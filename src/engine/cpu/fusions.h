// The fusions that only the fast CPU backend makes.
#pragma once

#include "engine/ops/op.h"

namespace ddp {

// A whole model of one layer, straight from the data set's bytes. It does not write the gather's x.
struct LinearClassifier {
  using IsFusion = void;
  Gather gather;
  Linear forward;
  Loss loss;
  LinearBackward backward;

  void declare(Signature& op) {
    gather.declare(op);
    forward.declare(op);
    loss.declare(op);
    backward.declare(op);
  }
};

// A Gather that also writes a copy of x for each further thread, or a layer that reads those.
template <class Part>
struct WithCopies {
  using IsFusion = void;
  Part part;
  float* copies;

  void declare(Signature& op) { part.declare(op); }
};

}  // namespace ddp

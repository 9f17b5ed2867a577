// Operations that only a backend's rewrite makes. Their plain form is that of their parts.
#pragma once

#include "ops/input.h"
#include "ops/linear.h"
#include "ops/loss.h"

namespace ddp {

// The last layer, from its input to that input's gradient.
struct Head {
  Linear forward;
  Loss loss;
  LinearBackward backward;

  auto arguments() { return std::tie(forward, loss, backward); }
  template <class Loops>
  void run(Loops& on) const {
    forward.run(on);
    loss.run(on);
    backward.run(on);
  }
};

// A whole model of one layer. A tuned form need not write x.
struct Classifier {
  Gather gather;
  Head head;

  auto arguments() { return std::tie(gather, head); }
  template <class Loops>
  void run(Loops& on) const {
    gather.run(on);
    head.run(on);
  }
};

// A Gather that also writes a copy of x for each further thread, or a layer that reads those.
template <class Part>
struct WithCopies {
  Part part;
  float* copies;

  auto arguments() { return std::tie(part); }
  void run(HostLoops& on) const { part.run(on); }
};

using FusedOps = std::tuple<Head, Classifier, WithCopies<Gather>, WithCopies<Linear>,
                            WithCopies<LinearBackward>>;

}  // namespace ddp

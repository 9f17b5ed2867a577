// Operations that only a backend's rewrite makes. Their plain form is that of their parts.
#pragma once

#include "engine/ops/elementwise.h"
#include "engine/ops/input.h"
#include "engine/ops/layer_norm.h"
#include "engine/ops/linear.h"
#include "engine/ops/loss.h"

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

// Two in a row, of which the second reads what the first writes. Where nothing else needs that, it
// is the tensor that the second writes too.
template <class First, class Second>
struct Pair {
  First first;
  Second second;

  auto arguments() { return std::tie(first, second); }
  template <class Loops>
  void run(Loops& on) const {
    first.run(on);
    second.run(on);
  }
};

using LinearGelu = Pair<Linear, Activation<Gelu>>;
using LinearAdd = Pair<Linear, Add>;                        // its y is the sum's a
using LayerNormBackwardAdd = Pair<LayerNormBackward, Add>;  // its dx is the sum's b

// Backward through a linear layer and the GELU before it. The layer's x is the GELU's input at
// first, and becomes its output on the way, so that forward need not keep both.
struct GeluLinearBackward {
  Gelu gelu;
  LinearBackward layer;

  auto arguments() { return std::tie(layer); }
  template <class Loops>
  void run(Loops& on) const {
    to_input().run(on);
    between_products(on);
    to_weights().run(on);
  }

  template <class Loops>
  void between_products(Loops& on) const {
    ActivationBackward<Gelu>{layer.x, layer.dx, layer.dx, gelu}.run(on);
    Activation<Gelu>{layer.x, layer.x, gelu}.run(on);
  }
  LinearBackward to_input() const {
    LinearBackward part = layer;
    part.dweight = part.dbias = {};
    return part;
  }
  LinearBackward to_weights() const {
    LinearBackward part = layer;
    part.dx = {};
    return part;
  }
};

using FusedOps =
    std::tuple<LinearGelu, LinearAdd, LayerNormBackwardAdd, GeluLinearBackward, Head, Classifier,
               WithCopies<Gather>, WithCopies<Linear>, WithCopies<LinearBackward>>;

}  // namespace ddp

// Operations in which no element needs another.
#pragma once

#include "engine/core/random.h"
#include "engine/ops/batch.h"

namespace ddp {

// y = f(x).
template <class Function>
struct Activation {
  static constexpr bool kInPlace = true;
  Tensor x, y;
  Function function{};

  auto arguments() { return std::tie(x, y); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(y, *this);
  }
  DDP_ANYWHERE void element(int r, int c) const { y.set(r, c, function.forward(x.at(r, c))); }
};

template <class Function>
struct ActivationBackward {
  static constexpr bool kInPlace = true;
  Tensor saved;  // forward's x; or its y, if the function can do with that
  Tensor dy, dx;
  Function function{};

  auto arguments() { return std::tie(saved, dy, dx); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(dx, *this);
  }
  DDP_ANYWHERE void element(int r, int c) const {
    dx.set(r, c, function.backward(saved.at(r, c), dy.at(r, c)));
  }
};

struct Relu {
  DDP_ANYWHERE static float forward(float x) { return rectified(x); }
  DDP_ANYWHERE static float backward(float y, float dy) { return y > 0 ? dy : 0; }
};

// x times the probability that a standard normal is below x, as nn.GELU() has it.
struct Gelu {
  bool by_tanh = false;  // approximate="tanh", here as the sigmoid that it equals

  DDP_ANYWHERE float below(float x) const {
    return by_tanh ? 1 / (1 + expf(x * (-1.59576912F - 0.071354816F * x * x)))
                   : erfcf(x * -0.70710678F) / 2;
  }
  DDP_ANYWHERE float forward(float x) const { return x * below(x); }
  DDP_ANYWHERE float backward(float x, float dy) const {
    const float p = below(x);
    const float density = by_tanh ? p * below(-x) * (1.59576912F + 0.21406444F * x * x)
                                  : 0.39894228F * expf(x * x / -2);
    return dy * (p + x * density);
  }
};

// Between fp32 and bf16.
struct Cast {
  Tensor x, y;

  auto arguments() { return std::tie(x, y); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(y, *this);
  }
  DDP_ANYWHERE void element(int r, int c) const { y.set(r, c, x.at(r, c)); }
};

struct Add {
  static constexpr bool kInPlace = true;
  Tensor a, b, y;

  auto arguments() { return std::tie(a, b, y); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(y, *this);
  }
  DDP_ANYWHERE void element(int r, int c) const { y.set(r, c, a.at(r, c) + b.at(r, c)); }
};

// Brings a gradient into the gradient array, for an operation that took a parameter as its x.
struct Accumulate {
  Tensor term;
  Gradient to;

  auto arguments() { return std::tie(term, to); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(to, *this);
  }
  DDP_ANYWHERE void element(int r, int c) const { to.put(r, c, term.at(r, c)); }
};

// Zeroes elements at random, and scales the others up to keep the mean: activations forward, and
// gradients backward. The mask is a function of seed, step, sample and unit, so it needs no memory,
// and neither the rank nor the micro-batch that takes a sample changes it.
struct Dropout {
  static constexpr bool kInPlace = true;
  MicroBatch batch;
  float probability;
  uint64_t seed;
  int64_t first_unit;  // a sample's units are numbered through all layers
  Tensor x, y;
  bool whole_samples = false;  // each is one unit, as in drop path

  auto arguments() { return std::tie(batch, x, y); }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(y.rows(), y.cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const Random random(seed, Purpose::dropout, batch.state->step);
    const uint64_t first = (batch.sample(r / y.area()) << 32) + first_unit;
    const int64_t row_start = int64_t{r % y.area()} * y.cols();
    // A factor, since the processor could never predict a branch.
    const auto factor = [&, scale = 1 / (1 - probability)](int64_t unit) {
      return scale * static_cast<float>(random.uniform(first + unit) >= probability);
    };
    const float of_sample = factor(0);
    for (int c = lanes.first; c < y.cols(); c += lanes.count) {
      y.set(r, c, x.at(r, c) * (whole_samples ? of_sample : factor(row_start + c)));
    }
  }
};

using ElementwiseOps = std::tuple<Activation<Relu>, ActivationBackward<Relu>,  //
                                  Activation<Gelu>, ActivationBackward<Gelu>,  //
                                  Cast, Add, Accumulate, Dropout>;

}  // namespace ddp

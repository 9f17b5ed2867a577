// Operations in which no element needs another.
#pragma once

#include "engine/core/random.h"
#include "engine/ops/signature.h"

namespace ddp {

// y = f(x).
template <class Function>
struct Activation {
  Tensor x, y;
  Function function{};

  void declare(Signature& op) { op.reads(x).writes(y).takes(Signature::kAnyType).in_place(); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(y, *this);
  }
  DDP_ANYWHERE void element(int r, int c) const { y.set(r, c, function.forward(x.at(r, c))); }
};

template <class Function>
struct ActivationBackward {
  Tensor saved;  // forward's x, or its y where the function's backward needs no more
  Tensor dy, dx;
  Function function{};

  void declare(Signature& op) {
    op.reads(saved, dy).writes(dx).takes(Signature::kAnyType).in_place();
  }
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

  DDP_ANYWHERE float cdf(float x) const {
    return by_tanh ? 1 / (1 + expf(x * (-1.59576912F - 0.071354816F * x * x)))
                   : erfcf(x * -0.70710678F) / 2;
  }
  DDP_ANYWHERE float forward(float x) const { return x * cdf(x); }
  DDP_ANYWHERE float backward(float x, float dy) const {
    const float p = cdf(x);
    const float density = by_tanh ? p * cdf(-x) * (1.59576912F + 0.21406444F * x * x)
                                  : 0.39894228F * expf(x * x / -2);
    return dy * (p + x * density);
  }
};

struct Tanh {
  DDP_ANYWHERE static float forward(float x) { return tanhf(x); }
  DDP_ANYWHERE static float backward(float y, float dy) { return dy * (1 - y * y); }
};

// Between fp32 and bf16.
struct Cast {
  Tensor x, y;

  void declare(Signature& op) { op.reads(x).writes(y).takes(Signature::kAnyType); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(y, *this);
  }
  DDP_ANYWHERE void element(int r, int c) const { y.set(r, c, x.at(r, c)); }
};

struct Add {
  Tensor a, b, y;

  void declare(Signature& op) { op.reads(a, b).writes(y).takes(Signature::kAnyType).in_place(); }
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

  void declare(Signature& op) { op.reads(term).writes(to); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(to, *this);
  }
  DDP_ANYWHERE void element(int r, int c) const { to.put(r, c, term.at(r, c)); }
};

// Zeroes elements at random, and scales the others up to keep the mean. It is a function of seed,
// step, sample and unit, so it needs no memory, and neither the rank nor the micro-batch that takes
// a sample changes it.
struct DropoutMask {
  MicroBatch batch{};
  float probability = 0;
  uint64_t seed = 0;
  int64_t first_unit = 0;      // a sample's units are numbered through all layers
  bool whole_samples = false;  // each is one unit, as in drop path
};

// What a mask multiplies the columns of y's row r by.
class DropoutFactors {
 public:
  DDP_ANYWHERE DropoutFactors(const DropoutMask& mask, const Tensor& y, int r)
      : random_(mask.seed, Purpose::dropout, mask.batch.state->step),
        first_((mask.batch.sample(r / y.area()) << 32) + mask.first_unit),
        row_start_(int64_t{r % y.area()} * y.cols()),
        probability_(mask.probability),
        scale_(1 / (1 - mask.probability)),
        whole_samples_(mask.whole_samples),
        of_sample_(of_unit(0)) {}

  DDP_ANYWHERE float operator[](int c) const {
    return whole_samples_ ? of_sample_ : of_unit(row_start_ + c);
  }

 private:
  // A product, since the processor could never predict a branch.
  DDP_ANYWHERE float of_unit(int64_t unit) const {
    return scale_ * static_cast<float>(random_.uniform(first_ + unit) >= probability_);
  }

  Random random_;
  uint64_t first_;
  int64_t row_start_;
  float probability_, scale_;
  bool whole_samples_;
  float of_sample_;
};

// Of activations in forward, and of their gradients in backward.
struct Dropout {
  DropoutMask mask;
  Tensor x, y;

  void declare(Signature& op) {
    op.reads(mask.batch, x).writes(y).takes(Signature::kAnyType).in_place();
  }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(y.rows(), y.cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const DropoutFactors factors(mask, y, r);
    for (int c = lanes.first; c < y.cols(); c += lanes.count) y.set(r, c, x.at(r, c) * factors[c]);
  }
};

using ElementwiseOps = std::tuple<Activation<Relu>, ActivationBackward<Relu>,  //
                                  Activation<Gelu>, ActivationBackward<Gelu>,  //
                                  Activation<Tanh>, ActivationBackward<Tanh>,  //
                                  Cast, Add, Accumulate, Dropout>;

}  // namespace ddp

// Operations in which no element needs another.
#pragma once

#include <type_traits>

#include "engine/core/fast_math.h"
#include "engine/core/random.h"
#include "engine/ops/signature.h"

namespace ddp {

// A function of one element is a struct with forward(x) and backward(x, dy), which returns dx.
//   kBackwardTakesY  says that backward gets y in x's place, so that x need not be kept.
//   kParameters      says that it has so many parameters `p`, each with a value for every column.
//                    It then has forward(x, p) and backward(x, dy, p, dp), which also sets dp.
// That is all its arithmetic, both for the plain form and as a stage of a chain.
template <class Function, class = void>
constexpr int kParametersOf = 0;
template <class Function>
constexpr int kParametersOf<Function, std::void_t<decltype(Function::kParameters)>> =
    Function::kParameters;

template <class Function, class = void>
constexpr bool kTakesY = false;
template <class Function>
constexpr bool kTakesY<Function, std::enable_if_t<Function::kBackwardTakesY>> = true;

template <class Function>
DDP_INLINE float forward_of(const Function& function, float x, [[maybe_unused]] const float* p) {
  if constexpr (kParametersOf<Function> != 0) {
    return function.forward(x, p);
  } else {
    return function.forward(x);
  }
}

template <class Function>
DDP_INLINE float backward_of(const Function& function, float saved, float dy,
                             [[maybe_unused]] const float* p, [[maybe_unused]] float* dp) {
  if constexpr (kParametersOf<Function> != 0) {
    return function.backward(saved, dy, p, dp);
  } else {
    return function.backward(saved, dy);
  }
}

// One for each of a function's parameters, and a spare, since an array may not be empty.
template <class Function, class Each>
using PerParameter = Each[kParametersOf<Function> + 1];

// y = f(x).
template <class Function>
struct Activation {
  Tensor x, y;
  Function function{};
  PerParameter<Function, Tensor> parameters{};

  void declare(Signature& op) {
    for (int i = 0; i < kParametersOf<Function>; ++i) op.reads(parameters[i]);
    op.reads(x).writes(y).takes(Signature::kAnyType).in_place();
  }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(y, *this);
  }
  DDP_ANYWHERE void element(int r, int c) const {
    PerParameter<Function, float> p{};
    for (int i = 0; i < kParametersOf<Function>; ++i) p[i] = parameters[i][0][c];
    y.set(r, c, forward_of(function, x.at(r, c), p));
  }
};

template <class Function, int kFirst>
struct TwoParameterGradients;

template <class Function>
struct ActivationBackward {
  Tensor saved;  // forward's x or y
  Tensor dy, dx;
  Function function{};
  PerParameter<Function, Tensor> parameters{};
  PerParameter<Function, Gradient> gradients{};

  void declare(Signature& op) {
    for (int i = 0; i < kParametersOf<Function>; ++i) op.reads(parameters[i]).writes(gradients[i]);
    op.reads(saved, dy).writes(dx).takes(Signature::kAnyType).in_place();
  }

  // A loop over the columns keeps two sums. The one that runs last may overwrite an input.
  template <int kFirst = 0, class Loops>
  void run(Loops& on) const {
    if constexpr (kFirst + 2 < kParametersOf<Function>) run<kFirst + 2>(on);
    if constexpr (kParametersOf<Function> == 0) {
      on.elements(dx, *this);
    } else {
      on.columns(dx, TwoParameterGradients<Function, kFirst>{*this});
    }
  }

  DDP_ANYWHERE float gradient_at(int r, int c, float* dp) const {
    PerParameter<Function, float> p{};
    for (int i = 0; i < kParametersOf<Function>; ++i) p[i] = parameters[i][0][c];
    return backward_of(function, saved.at(r, c), dy.at(r, c), p, dp);
  }
  DDP_ANYWHERE void element(int r, int c) const { dx.set(r, c, gradient_at(r, c, nullptr)); }
};

// Those of the parameters from kFirst on. The first two come with dx.
template <class Function, int kFirst>
struct TwoParameterGradients : ActivationBackward<Function> {
  DDP_ANYWHERE Terms terms(int r, int c) const {
    PerParameter<Function, float> dp{};
    const float gradient = this->gradient_at(r, c, dp);
    if (kFirst == 0) this->dx.set(r, c, gradient);
    return {dp[kFirst], dp[kFirst + 1]};
  }
  DDP_ANYWHERE void finish(int c, Sums sums) const {
    this->gradients[kFirst].put(0, c, sums.first);
    if (kFirst + 1 < kParametersOf<Function>) this->gradients[kFirst + 1].put(0, c, sums.second);
  }
};

struct Relu {
  static constexpr bool kBackwardTakesY = true;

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

// What a chain takes for GELU without tanh. Its errors are below 5e-7, in the value and the slope.
struct FastGelu {
  // The logarithm of the normal's tail is nearly a parabola. This is a minimax fit on [0, 7].
  DDP_INLINE static float normal_cdf(float x) {
    const float t = fminf(fabsf(x), 12);
    float p = 3.05141225e-5F * t - 7.3471732e-4F;
    p = ((p * t + 7.93302529e-3F) * t - 5.31408618e-2F) * t - 0.458993943F;
    const float tail = fast_exp2((p * t - 1.15112782F) * t - 1);
    return x < 0 ? tail : 1 - tail;
  }
  DDP_INLINE static float forward(float x) { return x * normal_cdf(x); }
  DDP_INLINE static float backward(float x, float dy) {
    return dy * (normal_cdf(x) + x * fast_exp2(x * x * -0.72134752F - 1.32574806F));
  }
};

struct Tanh {
  static constexpr bool kBackwardTakesY = true;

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
  Tensor origins{};            // if the rows are packed: see packing.h
  int tokens = 0;              // and the most that a sample has

  void declare(Signature& op) { op.reads(batch, origins); }

  struct Place {
    int32_t sample = 0;
    int32_t token = 0;
  };

  // Of row r, where a sample has `area` rows. `done` is the state's position.
  DDP_INLINE Place place_of(unsigned r, unsigned area, int32_t done) const {
    if (origins) {
      const int32_t origin = origins.as<int32_t>()[r];
      r = origin < 0 ? 0 : origin;
      area = tokens;
    }
    return {batch.sample_after(done, static_cast<int>(r / area)), static_cast<int32_t>(r % area)};
  }

  // The number of the unit in the row's first column.
  DDP_INLINE uint64_t unit_of(Place place, int cols) const {
    const int64_t within = whole_samples ? 0 : int64_t{place.token} * cols;
    return (static_cast<uint64_t>(place.sample) << 32) + first_unit + within;
  }

  DDP_INLINE Random random_at(int64_t step) const {
    return {seed, Purpose::dropout, uint64_t(step)};
  }

  // A product, since the processor could never predict a branch.
  DDP_INLINE float factor(const Random& random, uint64_t unit) const {
    return 1 / (1 - probability) * static_cast<float>(random.uniform(unit) >= probability);
  }
};

// What a mask multiplies the columns of y's row r by.
class DropoutFactors {
 public:
  DDP_ANYWHERE DropoutFactors(const DropoutMask& mask, const Tensor& y, int r)
      : mask_(mask),
        random_(mask.random_at(mask.batch.state->step)),
        first_(mask.unit_of(mask.place_of(r, y.area(), mask.batch.state->position), y.cols())),
        of_sample_(mask.factor(random_, first_)) {}

  DDP_ANYWHERE float operator[](int c) const {
    return mask_.whole_samples ? of_sample_ : mask_.factor(random_, first_ + c);
  }

 private:
  DropoutMask mask_;  // a copy, which no store to the row can be thought to change
  Random random_;
  uint64_t first_;
  float of_sample_;
};

// Of activations in forward, and of their gradients in backward.
struct Dropout {
  DropoutMask mask;
  Tensor x, y;

  void declare(Signature& op) {
    mask.declare(op);
    op.reads(x).writes(y).takes(Signature::kAnyType).in_place();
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

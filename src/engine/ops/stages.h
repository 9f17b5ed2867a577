// The stages that chains are made of, and the engine's own chains. chain.h says what a stage is.
#pragma once

#include "engine/ops/chain.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/layer_norm.h"

namespace ddp {

// x += up to kTerms tensors, which all get one gradient. Without kReplayed, backward takes them as
// zeros. That saves their loads, and is right if no stage needs x before an Output has saved it.
template <int kTerms, bool kReplayed>
struct AddTerms : Stage {
  Tensor terms[kTerms];
  Tensor gradient;

  void declare(Signature& op, bool is_backward) {
    declare_tensors(op, is_backward);
    op.includes(static_cast<bool>(terms[0]), "Add");
  }
  void declare_tensors(Signature& op, bool is_backward) {
    for (int i = 0; (!is_backward || kReplayed) && i < kTerms; ++i) op.reads(terms[i]);
    if (is_backward) op.writes(gradient);
  }

  template <class Lane>
  DDP_INLINE auto fetch(const Lane& lane) const {
    struct {
      typename Lane::Loaded terms[kTerms];
    } in{};
    if constexpr (!Lane::kIsBackward || kReplayed) {
      for (int i = 0; i < kTerms; ++i) in.terms[i] = lane.load(terms[i]);
    }
    return in;
  }

  template <class Lane, class In, class Values>
  DDP_INLINE void forward(Lane& lane, int /*first*/, const In& in, Values& x) const {
    for (int i = 0; (!Lane::kIsBackward || kReplayed) && i < kTerms; ++i) {
      for (int k = 0; k < lane.count; ++k) x[k] += in.terms[i][k];
    }
  }

  template <class Lane, class In, class Values>
  DDP_INLINE void backward(Lane& lane, int /*first*/, const In& /*in*/, const Values& /*x*/,
                           Values& g) const {
    lane.store(gradient, g);
  }
};

// Every chain starts with one.
template <bool kReplayed>
struct Input : AddTerms<1, kReplayed> {
  void declare(Signature& op, bool is_backward) { this->declare_tensors(op, is_backward); }
};

// y = x, for readers outside the chain, from which come up to kGradients terms of its gradient.
// With kSaves, backward reads x from `saved`, in place of working out what came before.
template <int kGradients, bool kSaves = false>
struct Output : Stage {
  Tensor y, copy, saved;
  Tensor dy[kGradients];

  void declare(Signature& op, bool is_backward) {
    if (!is_backward) op.writes_with_copy(y, copy);
    if (is_backward) op.reads(saved);
    for (int i = 0; is_backward && i < kGradients; ++i) op.reads(dy[i]);
  }

  template <class Lane>
  DDP_INLINE auto fetch(const Lane& lane) const {
    struct {
      typename Lane::Loaded saved, dy[kGradients];
    } in{};
    if constexpr (Lane::kIsBackward) {
      if (kSaves) in.saved = lane.load(saved);
      for (int i = 0; i < kGradients; ++i) in.dy[i] = lane.load(dy[i]);
    }
    return in;
  }

  template <class Lane, class In, class Values>
  DDP_INLINE void forward(Lane& lane, int /*first*/, const In& in, Values& x) const {
    if constexpr (!Lane::kIsBackward) {
      lane.store(y, x);
      lane.store(copy, x);
    }
    for (int k = 0; Lane::kIsBackward && kSaves && k < lane.count; ++k) x[k] = in.saved[k];
  }

  template <class Lane, class In, class Values>
  DDP_INLINE void backward(Lane& lane, int /*first*/, const In& in, const Values& /*x*/,
                           Values& g) const {
    for (int i = 0; i < kGradients; ++i) {
      for (int k = 0; k < lane.count; ++k) g[k] += in.dy[i][k];
    }
  }
};

// x = f(x), for a function of one element as elementwise.h describes it.
template <class Function>
struct Apply : Stage {
  static constexpr int kParameters = kParametersOf<Function>;

  bool is_on = false;
  Function function{};
  PerParameter<Function, ColumnParameter> own{};

  ColumnParameter* parameters() { return own; }
  void declare(Signature& op, bool /*is_backward*/) { op.includes(is_on, type_name<Function>()); }

  template <class Lane, class In, class Values>
  DDP_INLINE void forward(Lane& lane, int first, const In& /*in*/, Values& x) const {
    if (!is_on) return;
    for (int k = 0; k < lane.count; ++k) x[k] = forward_of(function, x[k], lane.values[k] + first);
  }

  template <class Lane, class In, class Values>
  DDP_INLINE void backward(Lane& lane, int first, const In& /*in*/, const Values& x,
                           Values& g) const {
    if (!is_on) return;
    for (int k = 0; k < lane.count; ++k) {
      const float* p = lane.values[k] + first;
      const float saved = kTakesY<Function> ? forward_of(function, x[k], p) : x[k];
      PerParameter<Function, float> dp{};
      g[k] = backward_of(function, saved, g[k], p, dp);
      for (int i = 0; i < kParameters; ++i) lane.sums[k][first + i] += dp[i];
    }
  }
};

// That of the linear layer whose product is the chain's input. An absent one reads as zeros.
struct Bias : Stage {
  static constexpr int kParameters = 1;

  ColumnParameter bias{};

  ColumnParameter* parameters() { return &bias; }
  void declare(Signature& op, bool /*is_backward*/) const {
    op.includes(static_cast<bool>(bias.value), "Bias");
  }

  template <class Lane, class In, class Values>
  DDP_INLINE void forward(Lane& lane, int first, const In& /*in*/, Values& x) const {
    for (int k = 0; k < lane.count; ++k) x[k] += lane.values[k][first];
  }

  template <class Lane, class In, class Values>
  DDP_INLINE void backward(Lane& lane, int first, const In& /*in*/, const Values& /*x*/,
                           Values& g) const {
    for (int k = 0; k < lane.count; ++k) lane.sums[k][first] += g[k];
  }
};

// Dropout, or drop path.
struct Drop : Stage {
  DropoutMask mask{};

  DDP_INLINE bool is_on() const { return mask.probability != 0; }
  void declare(Signature& op, bool /*is_backward*/) {
    mask.declare(op.includes(is_on(), "Dropout"));
  }

  // It is never prefetched: that is very slow where many blocks ask for one address.
  template <class Lane>
  DDP_INLINE DropoutMask::Place fetch(const Lane& lane) const {
    return is_on() ? mask.place_of(lane.row, lane.area, lane.position) : DropoutMask::Place();
  }

  template <class Lane, class Values>
  DDP_INLINE void forward(Lane& lane, int /*first*/, DropoutMask::Place place, Values& x) const {
    if (!is_on()) return;
    const Random random = mask.random_at(lane.step);
    const uint64_t unit = mask.unit_of(place, lane.cols);
    if (mask.whole_samples) {
      const float factor = mask.factor(random, unit);
      for (int k = 0; k < lane.count; ++k) x[k] *= factor;
    } else {
      for (int k = 0; k < lane.count; ++k) x[k] *= mask.factor(random, unit + lane.col + k);
    }
  }

  template <class Lane, class Values>
  DDP_INLINE void backward(Lane& lane, int first, DropoutMask::Place place, const Values& /*x*/,
                           Values& g) const {
    forward(lane, first, place, g);
  }
};

// Layer norm.
struct Normalise : Stage {
  static constexpr int kParameters = 2;

  float eps = 0;
  Tensor moments;  // absent if it is off
  ColumnParameter weight_and_bias[2]{};

  ColumnParameter* parameters() { return weight_and_bias; }
  void declare(Signature& op, bool is_backward) {
    (is_backward ? op.reads(moments) : op.writes(moments))
        .includes(static_cast<bool>(moments), "LayerNorm");
  }

  template <class Lane>
  DDP_INLINE Moments fetch(const Lane& lane) const {
    return Lane::kIsBackward && moments ? lane.read(moments.as<Moments>() + lane.row) : Moments();
  }

  template <class Lane, class Values>
  DDP_INLINE void forward(Lane& lane, int first, Moments own, Values& x) const {
    if (!moments) return;
    if constexpr (!Lane::kIsBackward) {
      own = Moments::of(
          lane, [&](int k) { return x[k]; }, eps);
      if (lane.col == 0 && lane.is_live) moments.as<Moments>()[lane.row] = own;
    }
    for (int k = 0; k < lane.count; ++k)
      x[k] = own.normalised(x[k]) * lane.values[k][first] + lane.values[k][first + 1];
  }

  template <class Lane, class Values>
  DDP_INLINE void backward(Lane& lane, int first, Moments own, const Values& x, Values& g) const {
    if (!moments) return;
    Floats<2> sums{};
    for (int k = 0; k < lane.count; ++k) {
      lane.sums[k][first] += g[k] * own.normalised(x[k]);
      lane.sums[k][first + 1] += g[k];
      g[k] *= lane.values[k][first];
      sums[0] += g[k];
      sums[1] += g[k] * own.normalised(x[k]);
    }
    sums = lane.sum(sums);
    const Terms means{sums[0] * (1.0F / lane.cols), sums[1] * (1.0F / lane.cols)};
    for (int k = 0; k < lane.count; ++k) g[k] = own.input_gradient(g[k], x[k], means);
  }
};

// The end of a residual branch and the next layer norm. It serves a norm before each branch, a norm
// after each sum, and any part of that.
struct Residual
    : Stages<Input<false>, Bias, Drop, AddTerms<1, false>, Output<1, true>, Normalise, Output<2>> {
  static constexpr int kNarrowest = 512;
  static constexpr int kWidest = kWidestChain;
  static constexpr bool kIsPointwise = false;
};

// Any function of one element, with the bias before it.
template <class Function>
struct Pointwise : Stages<Input<true>, Bias, Apply<Function>, Output<1>> {
  static constexpr int kNarrowest = kWidestChain;
  static constexpr int kWidest = kWidestChain;
  static constexpr bool kIsPointwise = true;
};

using ChainOps = std::tuple<Chain<Residual>, ChainBackward<Residual>,                        //
                            Chain<Pointwise<FastGelu>>, ChainBackward<Pointwise<FastGelu>>,  //
                            Chain<Pointwise<Gelu>>, ChainBackward<Pointwise<Gelu>>,          //
                            Chain<Pointwise<Tanh>>, ChainBackward<Pointwise<Tanh>>>;

}  // namespace ddp

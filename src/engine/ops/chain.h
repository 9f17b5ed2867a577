// A chain does the work of several row-wise operations while a row's values are in registers. Its
// stages are joined at compile time. Fusion switches on those that a model has: see nn/chains.h.
//
// A lane is one worker's share of a row: `count` neighbouring columns. It keeps the same columns
// for all its rows, with their parameters and the running sums of those parameters' gradients.
// cuda/chain.cuh and cpu/host_chain.h have the two kinds of lane. A stage has these functions:
//
//   declare(op, is_backward)        as an operation's
//   fetch(lane)                     makes its loads, so that all of a row's are in flight at once
//   forward(lane, first, in, x)     turns x into its output. `in` is what fetch returned, and its
//                                   parameters are the lane's from `first` on
//   backward(lane, first, in, x, g) turns g from the output's gradient into that of its input, x
//
// Backward runs forward again, without the stores, to give each stage its x. The compiler drops
// whatever of that nothing uses.
#pragma once

#include "engine/ops/signature.h"

namespace ddp {

template <int kCount>
struct Floats {
  float values[kCount];

  DDP_INLINE float& operator[](int k) { return values[k]; }
  DDP_INLINE float operator[](int k) const { return values[k]; }
};

// What a chain starts from. Unlike +0, adding -0 changes no float, so it costs no instruction.
template <class Lane>
DDP_INLINE typename Lane::Values zeros(const Lane& lane) {
  typename Lane::Values x;
  for (int k = 0; k < lane.count; ++k) x[k] = -0.0F;
  return x;
}

// It has a value for each column. Both are absent in a stage that is off.
struct ColumnParameter {
  Tensor value;
  Gradient gradient;

  void declare(Signature& op, bool is_backward) {
    op.reads(value);
    if (is_backward) op.writes(gradient);
  }
};

constexpr int kMostChainParameters = 14;

struct ChainParameters {
  ColumnParameter at[kMostChainParameters];
};

// What a stage need not say.
struct Stage {
  struct Nothing {};
  static constexpr int kParameters = 0;

  ColumnParameter* parameters() { return nullptr; }
  template <class Lane>
  DDP_INLINE Nothing fetch(const Lane& /*lane*/) const {
    return {};
  }
};

template <class... Each>
struct Stages;

template <>
struct Stages<> : Stage {
  template <class Visit>
  void for_each(const Visit& /*visit*/) {}
  template <class... Any>
  DDP_INLINE void forward(const Any&... /*all*/) const {}
  template <class... Any>
  DDP_INLINE void backward(const Any&... /*all*/) const {}
};

template <class Own, class = void>
constexpr bool kHoldsStages = false;
template <class Own>
constexpr bool kHoldsStages<Own, std::void_t<decltype(Own::rest)>> = true;

// One stage after the other.
template <class First, class... Rest>
struct Stages<First, Rest...> {
  static constexpr int kParameters = First::kParameters + Stages<Rest...>::kParameters;

  First head{};
  Stages<Rest...> rest{};

  // Those in a branch too.
  template <class Visit>
  void for_each(const Visit& visit) {
    if constexpr (kHoldsStages<First>) {
      head.for_each(visit);
    } else {
      visit(head);
    }
    rest.for_each(visit);
  }

  template <class Lane>
  DDP_INLINE auto fetch(const Lane& lane) const {
    struct Fetched {
      decltype(std::declval<First>().fetch(lane)) head;
      decltype(std::declval<Stages<Rest...>>().fetch(lane)) rest;
    };
    return Fetched{head.fetch(lane), rest.fetch(lane)};
  }

  template <class Lane, class In, class Values>
  DDP_INLINE void forward(Lane& lane, int first, const In& in, Values& x) const {
    head.forward(lane, first, in.head, x);
    rest.forward(lane, first + First::kParameters, in.rest, x);
  }

  template <class Lane, class In, class Values>
  DDP_INLINE void backward(Lane& lane, int first, const In& in, const Values& x, Values& g) const {
    Values y = x;
    head.forward(lane, first, in.head, y);
    rest.backward(lane, first + First::kParameters, in.rest, y, g);
    head.backward(lane, first, in.head, x, g);
  }
};

// A side chain, which ends in an Output. x goes on unchanged.
template <class... Each>
struct Branch : Stages<Each...> {
  template <class Lane, class In, class Values>
  DDP_INLINE void forward(Lane& lane, int first, const In& in, const Values& x) const {
    Values y = x;
    Stages<Each...>::forward(lane, first, in, y);
  }

  template <class Lane, class In, class Values>
  DDP_INLINE void backward(Lane& lane, int first, const In& in, const Values& x, Values& g) const {
    Values side = zeros(lane);
    Stages<Each...>::backward(lane, first, in, x, side);
    for (int k = 0; k < lane.count; ++k) g[k] += side[k];
  }
};

// A kind of chain derives from Stages<...>, and says which widths it has kernels for: one for up to
// kNarrowest columns, and one for each double of that up to kWidest. If it is pointwise, which is
// to say that no column needs another, it takes wider rows in pieces.
constexpr int kWidestChain = 4096;
constexpr int kChainColumnMultiple = 8;
constexpr const char* kChainKernel = "Chain";

template <class Kind, bool kBackward>
struct ChainPass {
  static_assert(Kind::kParameters <= kMostChainParameters && Kind::kWidest <= kWidestChain);
  static constexpr bool kIsBackward = kBackward;
  static constexpr int kParameters = Kind::kParameters;
  static constexpr int kParameterRoom = kParameters > 0 ? kParameters : 1;  // no array may be empty

  Kind stages;
  int cols;
  StepState* state = nullptr;

  void declare(Signature& op) {
    op.reads(state).takes(kBackward ? Signature::kAnyType : Signature::kAnyToFp32);
    op.kernel = kChainKernel;
    stages.for_each([&](auto& stage) {
      stage.declare(op, kBackward);
      for (int i = 0; i < stage.kParameters; ++i) stage.parameters()[i].declare(op, kBackward);
    });
  }

  // Any of its activations, which all have the same rows.
  Tensor activation() const {
    ChainPass copy = *this;
    Signature signature;
    copy.declare(signature);
    const Signature::Argument* argument = signature.begin();
    while (argument->tensor->rank == 1 || argument->tensor->type == Tensor::i32) ++argument;
    return *argument->tensor;
  }

  ChainParameters parameters() const {
    ChainParameters all{};
    int count = 0;
    Kind(stages).for_each([&](auto& stage) {
      for (int i = 0; i < stage.kParameters; ++i) all.at[count++] = stage.parameters()[i];
    });
    return all;
  }

  template <class Loops>
  void run(Loops& on) const {
    on.chain(*this);
  }

  template <class Lane, class In>
  DDP_INLINE void row(Lane& lane, const In& in) const {
    typename Lane::Values x = zeros(lane);
    if constexpr (kBackward) {
      typename Lane::Values g = zeros(lane);
      stages.backward(lane, 0, in, x, g);
    } else {
      stages.forward(lane, 0, in, x);
    }
  }
};

template <class Kind>
struct Chain : ChainPass<Kind, false> {};
template <class Kind>
struct ChainBackward : ChainPass<Kind, true> {};

}  // namespace ddp

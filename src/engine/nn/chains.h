// Finds chains in a model's forward operations. It does so before backward is recorded, so that a
// chain becomes one layer with one backward.
#pragma once

#include <algorithm>
#include <span>

#include "engine/nn/tape.h"
#include "engine/ops/dataflow.h"

namespace ddp {

// One attempt to fit a kind of chain to the list. Each stage in turn takes a reader of the value
// that the stages before it have made, or stays off.
class ChainFinder {
 public:
  static void fuse_chains(Tape& tape);

  // The first reader of the value that is of that type and that `accepts`, which is now taken.
  template <class Own, class Accepts>
  std::optional<Own> take(const Accepts& accepts) {
    for (const size_t index : flow.readers(value)) {
      const std::optional<Own> op = flow.get_if<Own>(index);
      if (!op || !may_take(index) || !accepts(*op)) continue;
      members_.push_back(index);
      return op;
    }
    return std::nullopt;
  }
  template <class Own>
  std::optional<Own> take() {
    return take<Own>([&](const Own& op) { return op.x.data == value.data; });
  }

  // Also takes the operation that writes that tensor, whose only reader is already in the chain.
  void take_producer_of(const Tensor& tensor) { members_.push_back(*flow.writers(tensor).begin()); }

  // The bias of the linear layer that writes the input for this chain alone, if there is one.
  Tensor take_bias();

  void advance_to(const Tensor& result);

  // The chain can write the value to *y, and take so many terms of its gradient. If it is to be
  // saved for backward, *saved gets it too.
  void offer_output(Tensor* y, size_t gradient_terms, Tensor* saved);

  // Keeps the stages as the best so far, if they can take their operations' place and cover more of
  // them.
  template <class Kind>
  void propose(Kind& stages);

  Dataflow& flow;
  Tensor value;

 private:
  struct OfferedOutput {
    Tensor value;
    Tensor* y;
    size_t gradient_terms;
    Tensor* saved;
    size_t members_before;
  };

  struct Proposal {
    size_t stages = 0;  // that are on
    size_t parameters = 0;
    std::function<void()> apply;
  };

  struct Attempt {
    size_t start;  // the index of the operation that must be taken first
    size_t most;   // operations that may be taken
    bool takes_bias;
  };

  ChainFinder(Tape& tape, Dataflow& flow, const Tensor& input, Attempt attempt, Proposal& best)
      : flow(flow), value(input), tape_(tape), input_(input), attempt_(attempt), best_(best) {}

  static std::vector<Tensor> gradient_terms(Tape& tape, const Tensor& y);
  static Tensor shared_gradient(Tape& tape, std::span<const Tensor> addends);

  bool may_take(size_t index) const;
  bool is_member(size_t index) const;
  bool is_read_outside(const Tensor& tensor) const;
  bool place_outputs();
  std::optional<size_t> position_for(Op chain) const;
  void propose(const Op& chain, size_t parameters, std::function<void()> backward);

  Tape& tape_;
  Tensor input_;
  Attempt attempt_;
  Proposal& best_;
  std::vector<size_t> members_;
  std::vector<Tensor> results_;
  std::vector<OfferedOutput> outputs_;
  std::optional<size_t> biased_layer_;
};

// fit() switches a stage on if the list has its operation. A program's own stage needs one too.
inline void fit(ChainFinder& /*finder*/, Stages<>& /*none*/) {}

template <class First, class... Rest>
void fit(ChainFinder& finder, Stages<First, Rest...>& stages) {
  fit(finder, stages.head);
  fit(finder, stages.rest);
}

template <class... Each>
void fit(ChainFinder& finder, Branch<Each...>& branch) {
  const Tensor trunk = finder.value;
  fit(finder, static_cast<Stages<Each...>&>(branch));
  finder.value = trunk;
}

template <bool kReplayed>
void fit(ChainFinder& finder, Input<kReplayed>& stage) {
  stage.terms[0] = finder.value;
}

template <int kTerms, bool kReplayed>
void fit(ChainFinder& finder, AddTerms<kTerms, kReplayed>& stage) {
  for (Tensor& term : stage.terms) {
    const auto add = finder.take<Add>([](const Add& sum) { return sum.a.data != sum.b.data; });
    if (!add) return;
    term = add->a.data == finder.value.data ? add->b : add->a;
    finder.advance_to(add->y);
  }
}

template <int kGradients, bool kSaves>
void fit(ChainFinder& finder, Output<kGradients, kSaves>& stage) {
  finder.offer_output(&stage.y, kGradients, kSaves ? &stage.saved : nullptr);
}

template <class Function>
void fit(ChainFinder& finder, Apply<Function>& stage) {
  const auto op = finder.take<Activation<Function>>();
  if (!op) return;
  stage.is_on = true;
  stage.function = op->function;
  for (int i = 0; i < stage.kParameters; ++i) stage.own[i].value = op->parameters[i];
  finder.advance_to(op->y);
}

void fit(ChainFinder& finder, Apply<FastGelu>& stage);
void fit(ChainFinder& finder, Bias& stage);
void fit(ChainFinder& finder, Drop& stage);
void fit(ChainFinder& finder, Normalise& stage);

template <class Kind>
void ChainFinder::propose(Kind& stages) {
  const int cols = input_.cols();
  if ((cols > Kind::kWidest && !Kind::kIsPointwise) || !place_outputs()) return;
  propose(Chain<Kind>{{stages, cols}}, Kind::kParameters, [&tape = tape_, stages, cols]() mutable {
    // A stage takes in the gradient `dy` of its `y`, and gives out the `gradient` of its `terms`.
    bool has_gradient = false;
    stages.for_each([&](auto& stage) {
      if constexpr (requires { stage.dy; })
        has_gradient |= std::ranges::copy(gradient_terms(tape, stage.y), stage.dy).out != stage.dy;
    });
    if (!has_gradient) return;
    stages.for_each([&](auto& stage) {
      if constexpr (requires { stage.terms; }) stage.gradient = shared_gradient(tape, stage.terms);
      for (ColumnParameter& own : std::span(stage.parameters(), stage.kParameters)) {
        if (tape.needs_gradient(own.value)) own.gradient = tape.weight_gradient(own.value);
      }
    });
    tape.run(ChainBackward<Kind>{{stages, cols}});
  });
}

// What a layer gives to Tape::offer_chain().
template <class Kind>
void find_chain(ChainFinder& finder) {
  Kind stages;
  fit(finder, stages);
  finder.propose(stages);
}

extern template void find_chain<Residual>(ChainFinder&);
extern template void find_chain<Pointwise<FastGelu>>(ChainFinder&);
extern template void find_chain<Pointwise<Gelu>>(ChainFinder&);
extern template void find_chain<Pointwise<Tanh>>(ChainFinder&);

}  // namespace ddp

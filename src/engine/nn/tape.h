// A model is a function that calls layers on tensors. It runs once, at start-up, and computes
// nothing: each layer leaves its operations on a tape, which every step replays.
#pragma once

#include <set>

#include "engine/nn/parameters.h"

namespace ddp {

class Tape;
class ChainFinder;

struct Variable : Tensor {
  Tape* tape = nullptr;
};

class Tape {
 public:
  // The backend pads the rows. A tape without one only shows what a model is like.
  Tape(ModelArrays& arrays, int micro_batch_size, bool training, const Backend* backend = nullptr)
      : micro_batch_size(micro_batch_size),
        training(training),
        arrays_(arrays),
        backend_(backend) {}
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;

  // Under PyTorch's name and shape. With that it is initialised, all-reduced, updated and saved.
  Variable parameter(const ParameterLayout::Parameter& wanted) { return parameters({wanted}); }
  // Several of one shape as one tensor, stacked along their first dimension. They keep their names,
  // and are all frozen if the first is.
  Variable parameters(std::vector<ParameterLayout::Parameter> parts);
  // It keys a parameter's first weights. Names are numbered in the order of their first mention.
  int number_of(const std::string& name);
  Tensor buffer(const ParameterLayout::Parameter& wanted);

  // New tensors. An input's first extent is the micro-batch's size, and so is that of a tensor like
  // it. They are recorded in fp32, and under mixed precision the backend changes that.
  Variable input(std::initializer_list<int> shape, Tensor::Type type = Tensor::f32);
  Variable packed_integers(PackedRows rows);  // (rows, 1)
  Variable like(Tensor x) { return {list_.like(x), this}; }
  Variable like(Tensor x, std::initializer_list<int> shape) {
    return like(padded({x.data, shape, x.type}));
  }
  Variable like_with_cols(Tensor x, int cols);
  Tensor for_all_samples(std::initializer_list<int> shape) {
    return list_.make(padded({nullptr, shape}), {});
  }

  // The whole loss, and so many logged terms behind it.
  Tensor loss(int terms = 0);

  // The index of one more sum that an evaluation keeps.
  int new_score() { return scores++; }

  void run(Op op);

  // Records another model as in eval() and under no_grad(). Its tensors are the arrays' constants.
  Variable without_training(const std::function<Variable()>& forward);

  // Leaves a layer's forward, which writes y. backward(dy) leaves the rest, if y gets a gradient.
  Variable record(const Op& forward, Variable y, std::function<void(Tensor)> backward);

  // For backward: where to write the gradient of one use of a tensor. The tape adds the uses up.
  Tensor gradient(Tensor x);
  Tensor gradient_if_needed(Tensor x);
  Gradient weight_gradient(Tensor weight);
  // Those of a matrix product, which is worth leaving out: absent if both are frozen.
  std::pair<Gradient, Gradient> weight_gradients(Tensor weight, Tensor bias);
  // A gradient of x that is counted only once it is given to add_gradient().
  Tensor new_gradient_of(Tensor x);
  void add_gradient(Tensor x, Tensor dx);
  bool needs_gradient(Tensor x) const { return x && need_gradients_.contains(x.data); }

  // Names a kind of chain that may serve the model, by its find_chain().
  using FindChain = void (*)(ChainFinder&);
  void offer_chain(FindChain kind);
  // Whether a chain has taken over the bias of the linear layer that writes y.
  bool has_chained_bias(Tensor y) const { return chained_biases_.contains(y.data); }

  AttentionForm attention_form(const Tensor& y, int heads) const {
    return backend_ != nullptr ? backend_->attention_form(y, heads) : AttentionForm::head_by_head;
  }

  // Returns the forward operations, and then those of backward.
  OpList finish();

  const int micro_batch_size;
  bool training;
  std::function<bool(const std::string&)> is_frozen = [](const std::string&) { return false; };
  uint64_t seed = 0;          // of dropout
  int64_t dropout_units = 0;  // of a sample, that the layers so far have numbered
  int scores = 0;             // that an evaluation adds up

 private:
  friend class ChainFinder;

  Tensor padded(Tensor shape) const;
  Variable place(const std::vector<ParameterLayout::Parameter>& parts, ParameterLayout& layout,
                 const std::shared_ptr<float>& array, const std::shared_ptr<float>* bf16_array);
  bool is_trained(Tensor x) const { return Storage::of(x).array == &arrays_.weights; }

  ModelArrays& arrays_;
  const Backend* backend_;
  OpList list_;
  Tensor loss_ = list_.make({nullptr, {1}}, {.array = &arrays_.gradients});
  std::map<std::string, int> parameter_numbers_;
  std::map<std::pair<const ParameterLayout*, std::string>, Variable> named_;
  bool is_another_model_ = false;

  // By a tensor's `data`.
  std::set<void*> need_gradients_;
  std::set<void*> written_gradients_;  // of parameters
  std::set<void*> chained_biases_;
  // A parameter's place, or the terms of an activation's gradient so far. Those are added up into
  // one, or into as many as the chain that writes the activation can take.
  std::map<void*, std::vector<Tensor>> gradients_;
  std::map<void*, size_t> most_terms_;

  std::vector<FindChain> kinds_of_chains_;
  std::map<size_t, std::function<void()>> backwards_;  // by the index of each layer's forward
  std::vector<std::pair<Tensor, Tensor>> to_add_;      // once the layer's backward has written them
};

}  // namespace ddp

// A model is a function that calls layers on tensors. It runs once, at start-up, and computes
// nothing: each layer leaves its operations on a tape, which every step replays.
#pragma once

#include <set>

#include "engine/nn/parameters.h"

namespace ddp {

class Tape;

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
  Variable parameter(ParameterLayout::Parameter wanted);
  Tensor buffer(ParameterLayout::Parameter wanted);

  // New tensors. An input's first extent is the micro-batch's size, and so is that of a tensor like
  // it. They are recorded in fp32, and under mixed precision the backend changes that.
  Variable input(std::initializer_list<int> shape, Tensor::Type type = Tensor::f32);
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
  void add_gradient(Tensor x, Tensor dx);

  // Returns the forward operations, and then those of backward.
  OpList finish();

  const int micro_batch_size;
  bool training;
  std::function<bool(const std::string&)> is_frozen = [](const std::string&) { return false; };
  uint64_t seed = 0;          // of dropout
  int64_t dropout_units = 0;  // of a sample, that the layers so far have numbered
  int scores = 0;             // that an evaluation adds up

 private:
  Tensor padded(Tensor shape) const;
  Variable untrained(const ParameterLayout::Parameter& wanted, ParameterLayout& layout,
                     const std::shared_ptr<float>& array);
  Tensor new_gradient_of(Tensor x);
  bool needs_gradient(Tensor x) const { return x && need_gradients_.contains(x.data); }
  bool is_trained(Tensor x) const { return Storage::of(x).array == &arrays_.weights; }

  ModelArrays& arrays_;
  const Backend* backend_;
  OpList list_;
  Tensor loss_ = list_.make({nullptr, {1}}, {.array = &arrays_.gradients});
  std::set<std::string> parameter_names_;
  std::map<std::pair<const ParameterLayout*, std::string>, Variable> named_;
  bool is_another_model_ = false;

  // By a tensor's `data`.
  std::set<void*> need_gradients_;
  std::set<void*> written_gradients_;  // of parameters
  std::map<void*, Tensor> gradients_;  // a parameter's place, or an activation's sum so far

  std::vector<std::pair<Tensor, std::function<void(Tensor)>>> layers_;
  std::vector<std::pair<Tensor, Tensor>> to_add_;  // once the layer's backward has written them
};

}  // namespace ddp

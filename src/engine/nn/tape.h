// A model is a function that calls layers on tensors. It runs once, at start-up, and computes
// nothing: each layer leaves its operations on a tape, which every step replays.
#pragma once

#include <deque>

#include "engine/nn/parameters.h"

namespace ddp {

// On a tape, a tensor's `data` points to one of these, and each replay puts its memory there.
struct Storage {
  const std::shared_ptr<float>* array = nullptr;  // an activation's is chosen after the recording
  size_t offset = 0;
  size_t end = 0;           // of a part of the gradient array
  bool per_sample = false;  // its first dimension is the micro-batch
  bool is_written = false;
  bool needs_gradient = false;
  bool is_output = false;  // and so is still there after the last operation
  Tensor gradient{};       // a parameter's place; or for an activation, the sum so far

  static Storage& of(const Tensor& tensor) { return *tensor.as<Storage>(); }
};

inline bool have_one_shape(const Tensor& a, const Tensor& b) {
  return std::ranges::equal(a.shape, b.shape) && a.rank == b.rank && a.stride == b.stride &&
         Storage::of(a).per_sample == Storage::of(b).per_sample;
}

// A tape's tensor as a view of its memory.
inline Tensor located(Tensor tensor, const MicroBatch& batch) {
  const Storage& storage = Storage::of(tensor);
  tensor.data = storage.array->get() + storage.offset;
  if (storage.per_sample) tensor.shape[0] = batch.size;
  return tensor;
}

class Tape;

struct Variable : Tensor {
  Tape* tape = nullptr;
};

class Tape {
 public:
  Tape(ModelArrays& arrays, int micro_batch_size, bool training,
       Tensor::Type product_type = Tensor::f32)
      : micro_batch_size(micro_batch_size),
        training(training),
        product_type(product_type),
        arrays_(arrays) {}
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;

  // Under PyTorch's name and shape. With that it is initialised, all-reduced, updated and saved.
  Variable parameter(ParameterLayout::Parameter wanted);
  Tensor buffer(ParameterLayout::Parameter wanted);

  // New tensors. An input's first extent is the micro-batch's size; the others' is, if x's is,
  // and they have x's type.
  Variable input(std::initializer_list<int> shape, Tensor::Type type = Tensor::f32);
  Variable like(Tensor x) { return make(x, {.per_sample = Storage::of(x).per_sample}); }
  Variable like(Tensor x, std::initializer_list<int> shape) {
    return like({x.data, shape, x.type});
  }
  Tensor loss(int floats = 1) {
    arrays_.loss_floats = std::max(arrays_.loss_floats, floats);
    return {&loss_, {floats}};
  }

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
  Ops finish();

  const int micro_batch_size;
  bool training;
  const Tensor::Type product_type;  // see Backend
  std::function<bool(const std::string&)> is_frozen = [](const std::string&) { return false; };
  uint64_t seed = 0;         // of dropout
  int64_t units = 0;         // of a sample, that dropout has numbered
  int scores = 0;            // that an evaluation adds up
  double multiply_adds = 0;  // forward

 private:
  Variable make(Tensor shape, Storage storage);
  Variable fixed(ParameterLayout::Parameter wanted, ParameterLayout& layout,
                 const std::shared_ptr<float>& array);

  ModelArrays& arrays_;
  std::deque<Storage> storage_;
  std::map<std::string, Variable> parameters_;
  Storage loss_{.array = &arrays_.gradients, .is_written = true};
  bool is_another_model_ = false;
  Ops ops_;
  std::vector<std::pair<Tensor, std::function<void(Tensor)>>> layers_;
  std::vector<std::pair<Tensor, Tensor>> to_add_;  // once the layer's backward has written them
};

}  // namespace ddp

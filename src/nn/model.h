#pragma once

#include <span>

#include "nn/architectures.h"
#include "nn/linear.h"

namespace ddp {

// A stack of layers, with all the memory that batches of up to `max_rows` samples need.
class Model {
 public:
  Model(Backend& backend, const ModelSpec& spec, int max_rows);
  ~Model();

  // Forward, loss and backward. Gradients go to the sink, times `scale`, and the loss to loss().
  // Backward finishes the gradient array from its end, and after each layer tells `finished` from
  // which offset on.
  void backpropagate(const Batch& batch, float scale, GradientSink sink,
                     const std::function<void(size_t)>& finished);

  // Forward alone, without dropout or augmentation and with the running statistics, adding to
  // *total. Returns the logits.
  Matrix score(const Batch& batch, Score* total);

  const ParameterLayout& layout() const { return arrays_.layout; }
  int max_rows() const { return max_rows_; }
  float* weights() const { return arrays_.weights.get(); }
  std::shared_ptr<float>& weights_memory() { return arrays_.weights; }  // to move them
  std::span<float> buffers() const { return {arrays_.buffers.get(), arrays_.buffer_layout.size()}; }

  // The step's loss rides behind the last gradient, so one all-reduce sums both.
  std::span<float> gradients_and_loss() const {
    return {arrays_.gradients.get(), layout().size() + 1};
  }
  float* loss() const { return &gradients_and_loss().back(); }

  bool has_image_layers() const { return dinput_ != nullptr; }

  // Parameters and buffers.
  StateDict random_state_dict(uint64_t seed) const;
  StateDict state_dict() const;
  void load_state_dict(StateDict tensors);

 private:
  // Returns the last layer's input (rows, in).
  Matrix forward_hidden(const Batch& batch, bool training);

  // Where a dense layer leaves the gradient of its input: null, if no layer comes before it.
  Matrix dx_of(size_t layer, int rows) const {
    return layer > 0 ? layers_[layer - 1].dy(rows) : Matrix{dinput_.get(), rows, features_};
  }

  Backend& backend_;
  int max_rows_;
  Criterion criterion_;
  ModelArrays arrays_;
  std::unique_ptr<Trunk> trunk_;  // for what works on images; null where the plain gather will do
  int features_;
  std::shared_ptr<float> input_;  // of the dense layers
  std::shared_ptr<float> dinput_;
  std::shared_ptr<int32_t> labels_;
  std::vector<Linear> layers_;
};

}  // namespace ddp

#pragma once

#include <span>

#include "nn/linear.h"
#include "nn/trunk.h"

namespace ddp {

struct ModelSpec {
  int features = 0;
  std::vector<int> hidden;  // none for the linear model
  int classes = 0;
  Criterion criterion{};
  Dropout dropout{};  // after each hidden layer

  enum Body { dense, cnn, resnet18 };
  Body body = dense;
  ImageShape image{};  // a dense model of grey images needs none, unless it augments
  bool small_stem = false;
  Augment augment{};

  // Of one sample's forward pass, roughly.
  double multiply_adds() const;
};

// A stack of layers, with all the memory that batches of up to `max_rows` samples need.
class Model {
 public:
  Model(Backend& backend, const ModelSpec& spec, int max_rows);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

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
  std::span<float> buffers() const { return {arrays_.buffers.get(), arrays_.buffer_layout.size()}; }

  // The step's loss rides behind the last gradient, so one all-reduce sums both.
  std::span<float> gradients_and_loss() const {
    return {arrays_.gradients.get(), layout().size() + 1};
  }
  float* loss() const { return &gradients_and_loss().back(); }

  // Without them, backward can descend by itself.
  bool has_image_layers() const { return trunk_ && trunk_->has_layers(); }

  // Parameters and buffers.
  Tensors random_state_dict(uint64_t seed) const;
  Tensors state_dict() const;
  void load_state_dict(Tensors tensors);

 private:
  // Returns the last layer's input (rows, in).
  Matrix features(const Batch& batch, bool training);

  // Where a dense layer leaves the gradient of its input, if any layer comes before it.
  Matrix dx_of(size_t layer, int rows) const {
    if (layer > 0) return layers_[layer - 1].dy(rows);
    return dinput_ ? dinput_->top(rows) : Matrix{};
  }

  Backend& backend_;
  int max_rows_;
  Criterion criterion_;
  ModelArrays arrays_;
  std::unique_ptr<Trunk> trunk_;  // null where the plain gather will do
  int features_;
  MatrixBuffer input_;  // of the dense layers
  std::optional<MatrixBuffer> dinput_;
  std::shared_ptr<int32_t> labels_;
  std::vector<Linear> layers_;
};

}  // namespace ddp

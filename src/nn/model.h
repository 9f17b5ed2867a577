#pragma once

#include <span>

#include "nn/linear.h"
#include "nn/parameters.h"

namespace ddp {

struct ModelSpec {
  int features = 0;
  std::vector<int> hidden;  // none for the linear model
  int classes = 0;
  Criterion criterion{};
  Dropout dropout{};  // after each hidden layer

  // Of one sample's forward pass.
  double multiply_adds() const;
};

// A stack of layers, with all the memory that batches of up to `max_rows` samples need.
class Model {
 public:
  Model(Backend& backend, const ModelSpec& spec, int max_rows);

  // Forward, loss and backward. Gradients go to the sink, times `scale`, and the loss to loss().
  // Backward finishes the gradient array from its end, and after each layer tells `finished` from
  // which offset on.
  void backpropagate(const Batch& batch, float scale, GradientSink sink,
                     const std::function<void(size_t)>& finished);

  // Forward alone, without dropout, adding to *total.
  void score(const Batch& batch, Score* total);

  const ParameterLayout& layout() const { return layout_; }
  int max_rows() const { return max_rows_; }
  float* weights() const { return weights_.get(); }

  // The step's loss rides behind the last gradient, so one all-reduce sums both.
  std::span<float> gradients_and_loss() const { return {gradients_.get(), layout_.size() + 1}; }
  float* loss() const { return &gradients_and_loss().back(); }

  Tensors state_dict() const { return layout_.export_tensors(backend_, weights()); }
  void load_state_dict(const Tensors& tensors) {
    layout_.import_tensors(backend_, tensors, weights());
  }

 private:
  // Returns the last layer's input (rows, in).
  Matrix features(const Batch& batch, bool training);

  // Where a layer leaves the gradient of its input. The first has no need to.
  Matrix dx_of(size_t layer, int rows) const {
    return layer == 0 ? Matrix{} : layers_[layer - 1].dy(rows);
  }

  Backend& backend_;
  int max_rows_;
  Criterion criterion_;
  ParameterLayout layout_;
  std::shared_ptr<float> weights_;
  std::shared_ptr<float> gradients_;
  MatrixBuffer input_;
  std::shared_ptr<int32_t> labels_;
  std::vector<Linear> layers_;
};

}  // namespace ddp

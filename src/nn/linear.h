#pragma once

#include "nn/parameters.h"

namespace ddp {

// Linear, bias, ReLU and dropout as one layer, with room for up to `max_rows` samples.
class Linear {
 public:
  // Adds its tensors to the arrays' layout.
  Linear(Backend& backend, ModelArrays& arrays, int max_rows, const std::string& name, int in,
         int out, bool relu, Dropout dropout)
      : backend_(backend),
        arrays_(arrays),
        weight_(arrays.layout.add(name + ".weight", {out, in}, Init::for_fan_in(in))),
        bias_(arrays.layout.add(name + ".bias", {out}, Init::for_fan_in(in))),
        in_(in),
        out_(out),
        relu_(relu),
        dropout_(dropout),
        y_(backend.make<float>(Matrix{nullptr, max_rows, out}.size())),
        dy_(backend.make<float>(Matrix{nullptr, max_rows, out}.size())) {}

  // x (rows, in) -> y (rows, out).
  Matrix forward(Matrix x) {
    x_ = x;
    backend_.linear_forward(params(), x, y());
    return y();
  }

  // dy (rows, out) -> dx (rows, in), and the parameters' gradients into the sink.
  void backward(Matrix dx, GradientSink sink) {
    backend_.linear_backward(params(), x_, y(), dy(x_.rows), dx, sink);
  }

  // While training: on y after forward, and on dy before backward.
  void drop(const Batch& batch, Matrix m) {
    if (dropout_.probability > 0) backend_.dropout(dropout_, batch, m);
  }

  // Where the layer after this one, or the loss, leaves the gradient of y.
  Matrix dy(int rows) const { return {dy_.get(), rows, out_}; }

  size_t first_gradient() const { return weight_; }

  LinearParams params() const {
    return {.weight = {arrays_.weights.get() + weight_, out_, in_},
            .bias = {arrays_.weights.get() + bias_, 1, out_},
            .dweight = {arrays_.gradients.get() + weight_, out_, in_},
            .dbias = {arrays_.gradients.get() + bias_, 1, out_},
            .relu = relu_};
  }

 private:
  Matrix y() const { return {y_.get(), x_.rows, out_}; }

  Backend& backend_;
  const ModelArrays& arrays_;
  size_t weight_;  // offsets in the arrays
  size_t bias_;
  int in_;
  int out_;
  bool relu_;
  Dropout dropout_;
  Matrix x_;
  std::shared_ptr<float> y_;
  std::shared_ptr<float> dy_;
};

}  // namespace ddp

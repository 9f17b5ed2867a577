#pragma once

#include "nn/backend.h"

namespace ddp {

// Linear, bias, ReLU and dropout as one layer, with room for up to `max_rows` samples.
class Linear {
 public:
  Linear(Backend& backend, LinearParams params, Dropout dropout, int max_rows)
      : backend_(backend),
        params_(params),
        dropout_(dropout),
        y_(backend, max_rows, params.weight.rows),
        dy_(backend, max_rows, params.weight.rows) {}

  // x (rows, in) -> y (rows, out).
  Matrix forward(Matrix x) {
    x_ = x;
    backend_.linear_forward(params_, x, y_.top(x.rows));
    return y_.top(x.rows);
  }

  // While training: on y after forward, and on dy before backward.
  void drop(const Batch& batch, Matrix m) {
    if (dropout_.probability > 0) backend_.dropout(dropout_, batch, m);
  }

  // dy (rows, out) -> dx (rows, in), and the parameters' gradients into the sink.
  void backward(Matrix dx, GradientSink sink) {
    backend_.linear_backward(params_, x_, y_.top(x_.rows), dy(x_.rows), dx, sink);
  }

  // Where the layer after this one, or the loss, leaves the gradient of y.
  Matrix dy(int rows) const { return dy_.top(rows); }

  const LinearParams& params() const { return params_; }

 private:
  Backend& backend_;
  LinearParams params_;
  Dropout dropout_;
  Matrix x_;
  MatrixBuffer y_;
  MatrixBuffer dy_;
};

}  // namespace ddp

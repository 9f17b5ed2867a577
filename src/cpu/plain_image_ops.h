#pragma once

#include "nn/images/ops.h"

namespace ddp {

// The operations on images as plain loops, as PlainBackend has the others.
class PlainImageOps : public ImageOps {
 public:
  void gather(const Batch& batch, Augment augment, Images x, int32_t* labels) override;
  void conv_forward(const ConvParams& layer, Images x, Images y) override;
  void conv_backward(const ConvParams& layer, Images x, Images dy, Images dx,
                     bool accumulate) override;
  void norm_forward(const NormParams& layer, Images x, const float* shortcut, Images y,
                    bool training) override;
  void norm_backward(const NormParams& layer, Images x, Images y, Images dy,
                     bool accumulate) override;
  void pool_forward(Window window, Images x, Images y, float* taps) override;
  void pool_backward(Window window, Images dy, const float* taps, Images dx) override;
  void average_forward(Images x, Images y) override;
  void average_backward(Images dy, Images dx) override;
  void flatten_forward(Images x, Matrix y) override;
  void flatten_backward(Matrix dy, Images dx) override;
  void add(Images sum, const float* term) override;
};

}  // namespace ddp

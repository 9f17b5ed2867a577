#pragma once

#include "cuda/blas.h"
#include "cuda/convolver.h"
#include "cuda/image_kernels.h"

namespace ddp::cuda {

// The operations on images, from kernels, cuDNN and cuBLAS.
class CudaImageOps final : public ImageOps {
 public:
  CudaImageOps(const Stream& stream, Blas& blas, Scratch* scratch, Precision precision)
      : stream_(stream), blas_(blas), scratch_(scratch), precision_(precision) {}

  void prepare_convolutions() override {
    if (!convolver_) convolver_ = make_convolver(stream_, precision_);
  }

  void gather(const Batch& batch, Augment augment, Images x, int32_t* labels) override {
    cuda::gather(stream_.get(), batch, augment, x, labels);
  }

  void conv_forward(const ConvParams& layer, Images x, Images y) override {
    if (x.count == 0) return;
    if (is_small(y)) {
      small_conv_forward(layer, x, y, [this](auto... factors) { blas_.multiply(factors...); });
    } else {
      convolver_->forward(layer, x, y);
    }
    if (layer.bias != nullptr) add_bias(stream_.get(), layer.bias, y);
  }

  void conv_backward(const ConvParams& layer, Images x, Images dy, Images dx,
                     bool accumulate) override {
    if (layer.bias != nullptr) bias_backward(stream_.get(), dy, layer.dbias, accumulate, scratch_);
    if (x.count > 0 && !is_small(dy)) return convolver_->backward(layer, x, dy, dx, accumulate);
    if (!accumulate) stream_.zero(layer.dweight, layer.weight_count(x, dy) * sizeof(float));
    if (x.count == 0) return;
    if (dx.data != nullptr) stream_.zero(dx.data, dx.size() * sizeof(float));
    small_conv_backward(layer, x, dy, dx, [this](auto... factors) { blas_.multiply(factors...); });
  }

  void norm_forward(const NormParams& layer, Images x, const float* shortcut, Images y,
                    bool training) override {
    cuda::norm_forward(stream_.get(), layer, x, shortcut, y, training, scratch_);
  }

  void norm_backward(const NormParams& layer, Images x, Images y, Images dy,
                     bool accumulate) override {
    cuda::norm_backward(stream_.get(), layer, x, y, dy, accumulate, scratch_);
  }

  void pool_forward(Window window, Images x, Images y, float* taps) override {
    cuda::pool_forward(stream_.get(), window, x, y, taps);
  }

  void pool_backward(Window window, Images dy, const float* taps, Images dx) override {
    cuda::pool_backward(stream_.get(), window, dy, taps, dx);
  }

  void average_forward(Images x, Images y) override { cuda::average_forward(stream_.get(), x, y); }
  void average_backward(Images dy, Images dx) override {
    cuda::average_backward(stream_.get(), dy, dx);
  }

  void flatten_forward(Images x, Matrix y) override { cuda::flatten_forward(stream_.get(), x, y); }
  void flatten_backward(Matrix dy, Images dx) override {
    cuda::flatten_backward(stream_.get(), dy, dx);
  }

  void add(Images sum, const float* term) override { cuda::add(stream_.get(), sum, term); }

 private:
  // For more pixels the products would be many, and each too small to fill a GPU.
  static bool is_small(Images y) { return y.area() == 1; }

  const Stream& stream_;
  Blas& blas_;
  Scratch* scratch_;
  Precision precision_;
  std::unique_ptr<Convolver> convolver_;
};

}  // namespace ddp::cuda

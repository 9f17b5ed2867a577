// The layers of convolutional networks, each with its forward and its backward.
#pragma once

#include <optional>

#include "nn/images/ops.h"
#include "nn/parameters.h"
#include "util/error.h"

namespace ddp {

// What a layer is made with.
struct LayerPlace {
  Backend& backend;
  ModelArrays& arrays;
  int max_rows;
  ImageShape input;

  LayerPlace after(ImageShape other) const { return {backend, arrays, max_rows, other}; }
};

class ImageLayer {
 public:
  virtual ~ImageLayer() = default;

  virtual Images forward(Images x, bool training) = 0;

  // Returns dx, and may overwrite dy. `room` is memory that dx may take; it is null if no dx is
  // wanted.
  virtual Images backward(Images dy, float* room, bool accumulate) = 0;

  virtual ImageShape output() const = 0;
  virtual bool needs_room() const { return true; }
};

// A layer that keeps its x and has a y of its own.
class SimpleLayer : public ImageLayer {
 public:
  ImageShape output() const override { return output_; }

 protected:
  SimpleLayer(const LayerPlace& place, ImageShape output)
      : ops_(place.backend.image_ops()),
        arrays_(place.arrays),
        output_(output),
        y_(place.backend.make<float>(place.max_rows * output.features())) {}

  static ImageShape slide(Window window, ImageShape x, int channels) {
    const ImageShape y{window.places(x.height), window.places(x.width), channels};
    if (y.height > 0 && y.width > 0) return y;
    throw bad_input("the images are too small for this model's pooling. Choose another --model.");
  }

  Images y() const { return {output_, x_.count, y_.get()}; }

  ImageOps& ops_;
  ModelArrays& arrays_;
  Images x_;

 private:
  ImageShape output_;
  std::shared_ptr<float> y_;
};

class Conv final : public SimpleLayer {
 public:
  // With a bias it starts as Conv2d does, and without one as in torchvision's ResNet.
  Conv(const LayerPlace& place, const std::string& name, int channels, Window window,
       bool bias = false)
      : SimpleLayer(place, slide(window, place.input, channels)), window_(window) {
    ops_.prepare_convolutions();
    const int taps = window.size * window.size;
    const Init init = bias ? Init::for_fan_in(place.input.channels * taps)
                           : Init{Init::normal, std::sqrt(2.0F / (channels * taps))};
    const std::vector<int64_t> shape{channels, place.input.channels, window.size, window.size};
    weight_ = arrays_.layout.add(name + ".weight", shape, init);
    if (bias) bias_ = arrays_.layout.add(name + ".bias", {channels}, init);
  }

  Images forward(Images x, bool /*training*/) override {
    x_ = x;
    ops_.conv_forward(params(), x, y());
    return y();
  }

  Images backward(Images dy, float* room, bool accumulate) override {
    ops_.conv_backward(params(), x_, dy, x_.in(room), accumulate);
    return x_.in(room);
  }

 private:
  ConvParams params() const {
    float* weights = arrays_.weights.get();
    float* gradients = arrays_.gradients.get();
    return {window_, weights + weight_, bias_ ? weights + *bias_ : nullptr, gradients + weight_,
            bias_ ? gradients + *bias_ : nullptr};
  }

  Window window_;
  size_t weight_;
  std::optional<size_t> bias_;
};

class BatchNorm final : public SimpleLayer {
 public:
  BatchNorm(const LayerPlace& place, const std::string& name, bool relu)
      : SimpleLayer(place, place.input),
        relu_(relu),
        statistics_(place.backend.make<float>(2 * place.input.channels)),
        weight_(add(arrays_.layout, name + ".weight", 1)),
        bias_(add(arrays_.layout, name + ".bias", 0)),
        running_mean_(add(arrays_.buffer_layout, name + ".running_mean", 0)),
        running_var_(add(arrays_.buffer_layout, name + ".running_var", 1)),
        batches_(arrays_.buffer_layout.add(name + ".num_batches_tracked", {}, {})) {}

  Images forward(Images x, bool training) override { return forward(x, nullptr, training); }

  Images forward(Images x, const float* shortcut, bool training) {
    x_ = x;
    has_shortcut_ = shortcut != nullptr;
    ops_.norm_forward(params(), x, shortcut, y(), training);
    return y();
  }

  bool needs_room() const override { return false; }

  // dx takes the place of x, which the convolution before this layer does not need.
  Images backward(Images dy, float* /*room*/, bool accumulate) override {
    ops_.norm_backward(params(), x_, y(), dy, accumulate);
    return x_;
  }

 private:
  size_t add(ParameterLayout& layout, const std::string& name, float value) const {
    return layout.add(name, {output().channels}, {Init::constant, value});
  }

  NormParams params() const {
    return {.weight = arrays_.weights.get() + weight_,
            .bias = arrays_.weights.get() + bias_,
            .dweight = arrays_.gradients.get() + weight_,
            .dbias = arrays_.gradients.get() + bias_,
            .running_mean = arrays_.buffers.get() + running_mean_,
            .running_var = arrays_.buffers.get() + running_var_,
            .batches = arrays_.buffers.get() + batches_,
            .mean = statistics_.get(),
            .scale = statistics_.get() + output().channels,
            .relu = relu_,
            .has_shortcut = has_shortcut_};
  }

  bool relu_;
  bool has_shortcut_ = false;
  std::shared_ptr<float> statistics_;
  size_t weight_;
  size_t bias_;
  size_t running_mean_;
  size_t running_var_;
  size_t batches_;
};

// ReLU and MaxPool2d as one layer, which spares a pass over the larger image each way.
class ReluPool final : public SimpleLayer {
 public:
  ReluPool(const LayerPlace& place, Window window)
      : SimpleLayer(place, slide(window, place.input, place.input.channels)),
        window_(window),
        taps_(place.backend.make<float>(place.max_rows * output().features())) {}

  Images forward(Images x, bool /*training*/) override {
    x_ = x;
    ops_.pool_forward(window_, x, y(), taps_.get());
    return y();
  }

  bool needs_room() const override { return false; }

  // dx takes the place of x, which the layer before needs only if it has a ReLU of its own.
  Images backward(Images dy, float* /*room*/, bool /*accumulate*/) override {
    ops_.pool_backward(window_, dy, taps_.get(), x_);
    return x_;
  }

 private:
  Window window_;
  std::shared_ptr<float> taps_;
};

class GlobalAveragePool final : public SimpleLayer {
 public:
  explicit GlobalAveragePool(const LayerPlace& place)
      : SimpleLayer(place, {1, 1, place.input.channels}) {}

  Images forward(Images x, bool /*training*/) override {
    x_ = x;
    ops_.average_forward(x, y());
    return y();
  }

  Images backward(Images dy, float* room, bool /*accumulate*/) override {
    ops_.average_backward(dy, x_.in(room));
    return x_.in(room);
  }
};

// torchvision's BasicBlock: relu(bn2(conv2(relu(bn1(conv1(x))))) + shortcut(x)).
class ResidualBlock final : public ImageLayer {
 public:
  ResidualBlock(const LayerPlace& place, const std::string& name, int channels, int stride)
      : ops_(place.backend.image_ops()),
        conv1_(place, name + ".conv1", channels, {3, stride, 1}),
        bn1_(place.after(output()), name + ".bn1", /*relu=*/true),
        conv2_(place.after(output()), name + ".conv2", channels, {3, 1, 1}),
        bn2_(place.after(output()), name + ".bn2", /*relu=*/true) {
    if (stride == 1 && channels == place.input.channels) return;
    shortcut_conv_.emplace(place, name + ".downsample.0", channels, Window{1, stride, 0});
    shortcut_bn_.emplace(place.after(output()), name + ".downsample.1", /*relu=*/false);
  }

  ImageShape output() const override { return conv1_.output(); }

  Images forward(Images x, bool training) override {
    const Images inner = bn1_.forward(conv1_.forward(x, training), training);
    if (shortcut_conv_) x = shortcut_bn_->forward(shortcut_conv_->forward(x, training), training);
    return bn2_.forward(conv2_.forward(inner, training), x.data, training);
  }

  // dy lies in memory as large as `room`.
  Images backward(Images dy, float* room, bool accumulate) override {
    Images dx = dy;
    for (ImageLayer* layer : std::initializer_list<ImageLayer*>{&bn2_, &conv2_, &bn1_, &conv1_}) {
      dx = layer->backward(dx, room, accumulate);
    }
    if (shortcut_conv_) {
      shortcut_conv_->backward(shortcut_bn_->backward(dy, nullptr, accumulate), dy.data,
                               accumulate);
    }
    ops_.add(dx, dy.data);
    return dx;
  }

 private:
  ImageOps& ops_;
  Conv conv1_;
  BatchNorm bn1_;
  Conv conv2_;
  BatchNorm bn2_;
  std::optional<Conv> shortcut_conv_;
  std::optional<BatchNorm> shortcut_bn_;
};

}  // namespace ddp

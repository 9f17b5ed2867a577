// What a device must offer for convolutional networks, beyond backend.h. C++17 too.
#pragma once

#include "nn/backend.h"
#include "util/random.h"

namespace ddp {

// A view of backend memory: (count, height, width, channels), with no padding.
struct Images : ImageShape {
  int count = 0;
  float* data = nullptr;

  DDP_ANYWHERE std::ptrdiff_t pixels() const { return std::ptrdiff_t{count} * area(); }
  DDP_ANYWHERE std::ptrdiff_t size() const { return count * features(); }
  DDP_ANYWHERE float* pixel(std::ptrdiff_t i) const { return data + i * channels; }
  DDP_ANYWHERE float* at(int n, int row, int col) const {
    return pixel((std::ptrdiff_t{n} * height + row) * width + col);
  }
  Images slice(int first, int part) const { return {*this, part, at(first, 0, 0)}; }
  Images in(float* other) const { return {*this, count, other}; }
};

// A square that slides over an image, as in Conv2d and MaxPool2d.
struct Window {
  int size = 1;
  int stride = 1;
  int pad = 0;

  // Along one side: how many places it has, and where the one numbered `place` starts.
  DDP_ANYWHERE int places(int extent) const { return (extent + 2 * pad - size + stride) / stride; }
  DDP_ANYWHERE int start(int place) const { return place * stride - pad; }

  // The part of that place which lies within the image, and not in the padding.
  DDP_ANYWHERE int begin(int place) const { return start(place) > 0 ? start(place) : 0; }
  DDP_ANYWHERE int end(int place, int extent) const {
    return start(place) + size < extent ? start(place) + size : extent;
  }

  // Numbers the pixels of the place (row, col).
  DDP_ANYWHERE int tap(int row, int col, int x_row, int x_col) const {
    return (x_row - start(row)) * size + x_col - start(col);
  }
};

struct ConvParams {
  Window window;
  float* weight = nullptr;  // (out, size, size, in)
  float* bias = nullptr;    // (out), or null
  float* dweight = nullptr;
  float* dbias = nullptr;

  std::size_t weight_count(ImageShape x, ImageShape y) const {
    return std::size_t{1} * y.channels * window.size * window.size * x.channels;
  }
};

// y = (x - mean) * scale * weight + bias + shortcut, then ReLU if asked. All arrays are (channels).
struct NormParams {
  float* weight = nullptr;
  float* bias = nullptr;
  float* dweight = nullptr;
  float* dbias = nullptr;
  float* running_mean = nullptr;
  float* running_var = nullptr;
  float* batches = nullptr;  // (1): num_batches_tracked
  float* mean = nullptr;     // forward leaves these two for backward
  float* scale = nullptr;    // 1 / deviation
  bool relu = false;
  bool has_shortcut = false;

  // PyTorch's defaults.
  static constexpr float kEps = 1e-5F;
  static constexpr float kMomentum = 0.1F;

  DDP_ANYWHERE void use_running_statistics(int c) const {
    mean[c] = running_mean[c];
    scale[c] = 1 / sqrtf(running_var[c] + kEps);
  }

  // From the sums of x - origin and of its square over `count` values. With an origin among them,
  // the variance does not drown in a large mean.
  DDP_ANYWHERE void use_batch_statistics(int c, float origin, double sum, double squares,
                                         std::ptrdiff_t count) const {
    const double offset = sum / count;
    const double spread = squares / count - offset * offset;
    const double variance = spread < 0 ? 0 : spread;
    mean[c] = static_cast<float>(origin + offset);
    scale[c] = 1 / sqrtf(static_cast<float>(variance) + kEps);
    if (count == 1) return;  // it says nothing of the variance
    const auto unbiased = static_cast<float>(variance * count / (count - 1));
    running_mean[c] += kMomentum * (mean[c] - running_mean[c]);
    running_var[c] += kMomentum * (unbiased - running_var[c]);
    if (c == 0) *batches += 1;
  }

  // From the sums of dy and of dy (x - mean). Fills means (2, channels), with which
  // dx = weight * scale * (dy - means[0] - means[1] * (x - mean)).
  DDP_ANYWHERE void use_gradient_sums(int c, double sum, double products, Images x, bool accumulate,
                                      float* means) const {
    dbias[c] = static_cast<float>(sum) + (accumulate ? dbias[c] : 0);
    dweight[c] = static_cast<float>(products * scale[c]) + (accumulate ? dweight[c] : 0);
    means[c] = static_cast<float>(sum / x.pixels());
    means[x.channels + c] = static_cast<float>(products * scale[c] * scale[c] / x.pixels());
  }
};

// One row of a batch as the model sees it. Its crop and flip are a function of seed, step and
// sample, so the rank that takes it changes neither.
class InputImage {
 public:
  DDP_ANYWHERE InputImage(const Batch& batch, int row, Augment augment, ImageShape shape)
      : pixels_(pixels_at(batch.samples, position_of(batch, row))),
        affine_(batch.samples.affine),
        shape_(shape) {
    constexpr int kPad = 4;
    const Random random(augment.seed, Purpose::augment, batch.state->step);
    const uint64_t first = uint64_t{3} * batch.samples.order[position_of(batch, row)];
    down_ = augment.crop ? random.below(first, 2 * kPad + 1) - kPad : 0;
    right_ = augment.crop ? random.below(first + 1, 2 * kPad + 1) - kPad : 0;
    flipped_ = augment.flip && random.below(first + 2, 2) == 1;
  }

  // Normalised. The padding is black.
  DDP_ANYWHERE float at(int row, int col, int channel) const {
    row += down_;
    col = (flipped_ ? shape_.width - 1 - col : col) + right_;
    const bool inside = row >= 0 && row < shape_.height && col >= 0 && col < shape_.width;
    const uint8_t pixel =
        inside ? pixels_[(channel * shape_.height + row) * shape_.width + col] : 0;
    return pixel * affine_[channel].scale + affine_[channel].shift;
  }

 private:
  const uint8_t* pixels_;
  const Affine* affine_;
  ImageShape shape_;
  int down_;
  int right_;
  bool flipped_;
};

// Queued like Backend's operations, and each accepts no images. Channels are a multiple of
// kRowAlignment, except in gather, flatten and the x of a convolution. Parameters' gradients are
// overwritten, or with `accumulate` added to.
class ImageOps {
 public:
  virtual ~ImageOps() = default;

  virtual void gather(const Batch& batch, Augment augment, Images x, int32_t* labels) = 0;

  // Before the first convolution. Throws, with the cure, if their library is missing.
  virtual void prepare_convolutions() {}

  // dx.data may be null.
  virtual void conv_forward(const ConvParams& layer, Images x, Images y) = 0;
  virtual void conv_backward(const ConvParams& layer, Images x, Images dy, Images dx,
                             bool accumulate) = 0;

  // Batch norm. `shortcut` has y's shape, or is null. Backward turns x into dx, and may
  // overwrite dy: where the layer has a shortcut, with that one's gradient.
  virtual void norm_forward(const NormParams& layer, Images x, const float* shortcut, Images y,
                            bool training) = 0;
  virtual void norm_backward(const NormParams& layer, Images x, Images y, Images dy,
                             bool accumulate) = 0;

  // ReLU and max pooling, of size 2 or 3. `taps`, of y's shape, gets each window's first largest,
  // or -1 if none is above zero.
  virtual void pool_forward(Window window, Images x, Images y, float* taps) = 0;
  virtual void pool_backward(Window window, Images dy, const float* taps, Images dx) = 0;

  // Each channel's mean: y is 1x1.
  virtual void average_forward(Images x, Images y) = 0;
  virtual void average_backward(Images dy, Images dx) = 0;

  // A row for each image, in PyTorch's order: channel, row, column.
  virtual void flatten_forward(Images x, Matrix y) = 0;
  virtual void flatten_backward(Matrix dy, Images dx) = 0;

  virtual void add(Images sum, const float* term) = 0;
};

}  // namespace ddp

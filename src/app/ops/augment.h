// timm's augmentations of the normalised input.
#pragma once

#include "engine/ops/input.h"

namespace ddp {

// RandomErasing: fills a box of some of the images with normal noise, in place.
struct Erase {
  Gather source;  // which has left the images in its x
  float probability;

  void declare(Signature& op) { op.reads(source.batch).updates(source.x); }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(source.x.count() * source.x.height(), source.x.width(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int line, Lanes lanes) const {
    const Tensor& x = source.x;
    const int n = line / x.height();
    const int y = line % x.height();
    const Random random(source.augment.seed, Purpose::erase, source.batch.state->step);
    const uint64_t first = source.samples().sample(n) << 32;
    if (random.uniform(first) >= probability) return;
    for (uint64_t draw = first + 1; draw < first + 40; draw += 4) {
      const double area = x.area() * (0.02 + (1.0 / 3 - 0.02) * random.uniform(draw));
      const double ratio = pow(0.3, 1.0 - 2 * random.uniform(draw + 1));
      const auto rows = static_cast<int>(rint(sqrt(area * ratio)));
      const auto cols = static_cast<int>(rint(sqrt(area / ratio)));
      if (rows >= x.height() || cols >= x.width()) continue;
      const int top = random.below(draw + 2, x.height() - rows + 1);
      float* box = x.pixel(n, y, random.below(draw + 3, x.width() - cols + 1));
      for (int i = lanes.first; y >= top && y < top + rows && i < cols * x.cols();
           i += lanes.count) {
        const uint64_t noise = first + 64 + 2 * (y * x.width() * x.cols() + i);
        box[i] = sqrtf(-2 * logf(1 - random.uniform(noise))) *
                 cosf(6.2831853F * random.uniform(noise + 1));
      }
      return;
    }
  }
};

// How this step mixes each sample with its partner: the global batch's first with its last, and so
// on. All ranks draw the same.
struct DrawMix {
  enum Field { kOwnPixels, kOwnLabel, kTop, kBottom, kLeft, kRight, kFields };

  MicroBatch batch{};
  double mixup, cutmix;  // the parameters of their Beta distributions; 0 is off
  uint64_t seed;
  int height, width;
  Tensor mix;  // (kFields): a sample's own weights, and the box that is its partner's

  void declare(Signature& op) { op.reads(batch).writes(mix); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(mix.columns(0, 1), *this);
  }

  DDP_ANYWHERE void element(int /*r*/, int /*c*/) const {
    const Random random(seed, Purpose::mix, batch.state->step);
    const bool cuts = mixup == 0 || (cutmix != 0 && random.below(0, 2) == 0);
    // Beta(a, a) from Student's t with 2a degrees of freedom, by the polar method.
    const double radius = sqrt(pow(1.0 - random.uniform(1), -1 / (cuts ? cutmix : mixup)) - 1);
    const double own = (1 + sin(atan(radius * cos(2 * M_PI * random.uniform(2))))) / 2;
    float* to = mix[0];
    for (int side = 0; side < 2; ++side) {
      const int extent = side == 0 ? height : width;
      const int length = cuts ? static_cast<int>(extent * sqrt(1 - own)) : 0;
      const int first = random.below(3 + side, extent) - length / 2;
      to[kTop + 2 * side] = fmaxf(first, 0);
      to[kBottom + 2 * side] = fminf(first + length, extent);
    }
    const float cut = (to[kBottom] - to[kTop]) * (to[kRight] - to[kLeft]) / (height * width);
    to[kOwnPixels] = cuts ? 1 : static_cast<float>(own);
    to[kOwnLabel] = to[kOwnPixels] - cut;
  }
};

struct MixImages {
  Tensor mix, x, partners, y;

  void declare(Signature& op) { op.reads(mix, x, partners).writes(y).in_place(); }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(y.count() * y.height(), y.width(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int line, Lanes lanes) const {
    const float* how = mix[0];
    const bool is_cut =
        line % y.height() >= how[DrawMix::kTop] && line % y.height() < how[DrawMix::kBottom];
    const int begin = is_cut ? static_cast<int>(how[DrawMix::kLeft]) * y.cols() : 0;
    const int end = is_cut ? static_cast<int>(how[DrawMix::kRight]) * y.cols() : 0;
    const int r = line * y.width();
    for (int i = lanes.first; i < y.width() * y.cols(); i += lanes.count) {
      const float own = i >= begin && i < end ? 0 : how[DrawMix::kOwnPixels];
      y[r][i] = own * x[r][i] + (1 - own) * partners[r][i];
    }
  }
};

// Gives each sample the weight of its class. A mixed image gets the mix of two.
struct WeighSamples {
  MicroBatch batch{};
  Tensor labels;
  Tensor mix{}, partners{};  // optional, together
  Tensor weights;

  void declare(Signature& op) { op.reads(batch, labels, mix, partners).writes(weights); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(weights, *this);
  }

  DDP_ANYWHERE float weight_of(const Tensor& classes, int n) const {
    const float* table = batch.samples.class_weights;
    return table != nullptr ? table[classes.as<int32_t>()[n]] : 1;
  }
  DDP_ANYWHERE void element(int n, int /*c*/) const {
    const float own = mix ? mix[0][DrawMix::kOwnLabel] : 1;
    weights[n][0] = own * weight_of(labels, n) + (mix ? (1 - own) * weight_of(partners, n) : 0);
  }
};

struct MixLabels {
  float smoothing;
  Tensor mix, labels, partners;
  Tensor targets;  // (count, classes)

  void declare(Signature& op) { op.reads(mix, labels, partners).writes(targets); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(targets, *this);
  }

  DDP_ANYWHERE void element(int n, int c) const {
    const float own = mix[0][DrawMix::kOwnLabel];
    const float part =
        (labels.as<int32_t>()[n] == c ? own : 0) + (partners.as<int32_t>()[n] == c ? 1 - own : 0);
    targets[n][c] = smoothing / targets.cols() + (1 - smoothing) * part;
  }
};

}  // namespace ddp

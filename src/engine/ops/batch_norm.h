// Normalises each channel over all samples and pixels, with PyTorch's defaults.
#pragma once

#include "engine/ops/signature.h"

namespace ddp {

// What forward and backward share.
struct NormalisedChannels {
  // The scale is 1 / std. Backward adds the means of dy, and of dy times the normalised x.
  enum Statistic { kMean, kScale, kMeanDy, kMeanDyX, kStatistics };

  Tensor x;
  Tensor weight, bias;  // (channels)
  Tensor statistics;    // (kStatistics, channels)

  DDP_ANYWHERE float normalised(int r, int c) const {
    return (x.at(r, c) - statistics[kMean][c]) * statistics[kScale][c];
  }

  // Backward works it out again, and fmaf leaves no choice of rounding that could change its sign.
  DDP_ANYWHERE float affine(int r, int c) const {
    return fmaf(normalised(r, c), weight[0][c], bias[0][c]);
  }
};

struct BatchNorm : NormalisedChannels {
  static constexpr float kEps = 1e-5F;
  static constexpr float kMomentum = 0.1F;

  Tensor running_mean, running_var, batches_tracked;
  bool training;
  Tensor y;
  Tensor shortcut{};  // fused: added to y
  bool relu = false;  // fused, after that
  MicroBatch batch{};

  void declare(Signature& op) {
    op.reads(batch, x, weight, bias, shortcut)
        .updates(running_mean, running_var, batches_tracked)
        .writes(statistics, y)
        .takes(Signature::kAnyType)
        .in_place()
        .includes(static_cast<bool>(shortcut), "Add")
        .includes(relu, "Relu");
  }
  template <class Loops>
  void run(Loops& on) const {
    if (x.count() == 0) return;
    on.columns(training ? x : x.slice(0, 0), *this);
    on.elements(y, *this);
  }

  // The sums are of offsets from the first pixel, so the variance does not drown in a large mean.
  DDP_ANYWHERE Terms terms(int r, int c) const {
    const float offset = x.at(r, c) - x.at(0, c);
    return {offset, offset * offset};
  }

  struct MeanAndVariance {
    float mean;
    double variance;

    DDP_ANYWHERE float scale() const { return 1 / sqrtf(static_cast<float>(variance) + kEps); }
  };

  // `origin` is the first pixel's value.
  DDP_ANYWHERE MeanAndVariance moments_of(int c, float origin, Sums sums) const {
    if (!training) return {running_mean[0][c], running_var[0][c]};
    const auto count = static_cast<double>(x.rows());
    const double offset = sums.first / count;
    const double variance = sums.second / count - offset * offset;
    return {static_cast<float>(origin + offset), variance < 0 ? 0 : variance};
  }

  DDP_ANYWHERE void record(int c, MeanAndVariance own) const {
    const auto count = static_cast<double>(x.rows());
    statistics[kMean][c] = own.mean;
    statistics[kScale][c] = own.scale();
    if (!training || !batch.moves_statistics) return;
    if (count == 1) return;  // one value says nothing of the variance
    const auto unbiased = static_cast<float>(own.variance * count / (count - 1));
    running_mean[0][c] += kMomentum * (own.mean - running_mean[0][c]);
    running_var[0][c] += kMomentum * (unbiased - running_var[0][c]);
    if (c == 0) batches_tracked[0][0] += 1;
  }

  DDP_ANYWHERE void finish(int c, Sums sums) const { record(c, moments_of(c, x.at(0, c), sums)); }

  DDP_ANYWHERE void element(int r, int c) const {
    const float z = shortcut ? affine(r, c) + shortcut.at(r, c) : affine(r, c);
    y.set(r, c, relu ? rectified(z) : z);
  }
};

// Mean and std depend on every x too. That takes out of dy its own mean, and its part along the
// normalised x.
struct BatchNormBackward : NormalisedChannels {
  Tensor dy;
  Gradient dweight, dbias;
  Tensor dx;
  // Fused: a ReLU right behind the norm, where x tells which elements passed.
  bool relu = false;
  // Fused: a ReLU behind a shortcut. dy goes through it in place, for the shortcut to use too.
  Tensor relu_y{};
  bool training = true;  // else forward took the running statistics, which do not depend on x

  void declare(Signature& op) {
    op.reads(x, weight, bias)
        .reads_or_updates(static_cast<bool>(relu_y), dy)
        .reads(relu_y)
        .updates(statistics)
        .writes(dweight, dbias, dx)
        .takes(Signature::kAnyType)
        .in_place()
        .includes(relu || relu_y, "Relu");
  }
  template <class Loops>
  void run(Loops& on) const {
    on.columns(x, *this);
    on.elements(dx, *this);
  }

  DDP_ANYWHERE float dz(int r, int c) const { return !relu || affine(r, c) > 0 ? dy.at(r, c) : 0; }

  DDP_ANYWHERE Terms terms(int r, int c) const {
    if (relu_y && !(relu_y.at(r, c) > 0)) dy.set(r, c, 0);
    return {dz(r, c), dz(r, c) * normalised(r, c)};
  }

  DDP_ANYWHERE void finish(int c, Sums sums) const {
    dbias.put(0, c, sums.first);
    dweight.put(0, c, sums.second);
    statistics[kMeanDy][c] = training ? static_cast<float>(sums.first / x.rows()) : 0;
    statistics[kMeanDyX][c] = training ? static_cast<float>(sums.second / x.rows()) : 0;
  }

  DDP_ANYWHERE void element(int r, int c) const {
    const float rest =
        dz(r, c) - statistics[kMeanDy][c] - statistics[kMeanDyX][c] * normalised(r, c);
    dx.set(r, c, weight[0][c] * statistics[kScale][c] * rest);
  }
};

using BatchNormOps = std::tuple<BatchNorm, BatchNormBackward>;

}  // namespace ddp

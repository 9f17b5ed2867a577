// Batch norm is bound by memory. Each way, a first launch sums down the channels, and a second
// applies the result to every element. A thread takes one pack of channels in a group of four
// pixels at a time: four in a row, or with pooling a 2x2 square, of which each pooled pixel has
// one.
#pragma once

#include "cuda/loops.cuh"
#include "cuda/norm_fusion.h"

namespace ddp::cuda {

using Pack = Words<4>;

template <bool kIsBf16, bool kIsPooled>
struct NormLayout {
  static constexpr int kSize = kIsBf16 ? 8 : 4;  // channels in a pack
  using Values = Floats<kSize>;

  explicit NormLayout(const Tensor& x)
      : rows(static_cast<int>(x.rows())),
        packs(x.cols() / kSize),
        height(x.height()),
        width(x.width()),
        groups(kIsPooled ? x.count() * ((height + 1) / 2) * ((width + 1) / 2) : (rows + 3) / 4) {}

  DDP_DEVICE Pack& at(const Tensor& all, int row, int p) const {
    return all.as<Pack>()[row * packs + p];
  }
  DDP_DEVICE static Values unpacked(Pack pack) {
    Packed<kSize> loaded{{}, kIsBf16};
    for (int w = 0; w < 4; ++w) loaded.words.at[w] = pack.at[w];
    Values values;
    for (int k = 0; k < kSize; ++k) values[k] = loaded[k];
    return values;
  }
  DDP_DEVICE static Pack packed(const Values& values) {
    Pack pack;
    store_packed<kSize>(&pack, 0, kIsBf16, values);
    return pack;
  }

  struct Group {
    int first, i, j;  // the first pixel's row of x, and with pooling its place in the image
    int row[4];       // a pixel beyond the edge repeats the first
    bool is_inside[4];
  };
  DDP_DEVICE int pooled_width() const { return (width + 1) / 2; }
  DDP_DEVICE Group group(unsigned g) const {
    Group own{};
    own.first = static_cast<int>(4 * g);
    if (kIsPooled) {
      const unsigned pooled_height = (height + 1) / 2;
      const unsigned line = g / pooled_width();
      const unsigned image = line / pooled_height;
      own.i = 2 * (line - image * pooled_height);
      own.j = 2 * (g - line * pooled_width());
      own.first = (image * height + own.i) * width + own.j;
    }
    for (int q = 0; q < 4; ++q) {
      own.is_inside[q] =
          kIsPooled ? own.i + q / 2 < height && own.j + q % 2 < width : own.first + q < rows;
      own.row[q] = own.first + (!own.is_inside[q] ? 0 : kIsPooled ? q / 2 * width + q % 2 : q);
    }
    return own;
  }

  int rows, packs, height, width, groups;
};

// A direction has add(), which takes a group into the sums, finish(), which turns a channel's sums
// into four factors, and apply(), which works on a group with those.
template <bool kIsBf16, bool kIsPooled>
struct NormForward : NormLayout<kIsBf16, kIsPooled> {
  using Layout = NormLayout<kIsBf16, kIsPooled>;
  using Layout::at, Layout::kSize, Layout::unpacked;
  using Values = typename Layout::Values;

  explicit NormForward(const FusedNorm& op) : Layout(op.norm.x), op(op) {}

  DDP_ANYWHERE bool sums() const { return op.norm.training; }
  DDP_DEVICE bool applies() const { return static_cast<bool>(op.norm.y); }
  DDP_DEVICE Values origin(int p) const { return unpacked(at(op.norm.x, 0, p)); }

  DDP_DEVICE void add(int g, int p, const Values& origin, Values* sums) const {
    const auto own = this->group(g);
    Pack tile[4];
    for (int q = 0; q < 4; ++q) tile[q] = at(op.norm.x, own.row[q], p);
    for (int q = 0; q < 4; ++q) {
      const Values value = unpacked(tile[q]);
      for (int k = 0; k < kSize; ++k) {
        const float offset = own.is_inside[q] ? value[k] - origin[k] : 0;
        sums[0][k] += offset;
        sums[1][k] += offset * offset;
      }
    }
  }

  // What finish() needs from memory, so that it can be loaded early.
  struct Channel {
    float origin, weight, bias;
    float shortcut_gain, shortcut_bias;
  };
  DDP_DEVICE Channel channel(int c) const {
    Channel own{op.norm.x.at(0, c), op.norm.weight[0][c], op.norm.bias[0][c], 1, 0};
    if (const NormalisedChannels& other = op.projection; other.weight) {
      own.shortcut_gain = other.statistics[BatchNorm::kScale][c] * other.weight[0][c];
      own.shortcut_bias =
          other.bias[0][c] - other.statistics[BatchNorm::kMean][c] * own.shortcut_gain;
    }
    return own;
  }

  // Gives the mean, the gain, the bias and the shortcut's gain.
  DDP_DEVICE float4 finish(int c, const Channel& own, Sums sums) const {
    const BatchNorm::MeanAndVariance moments = op.norm.moments_of(c, own.origin, sums);
    if (blockIdx.y == 0) op.norm.record(c, moments);
    return {moments.mean, moments.scale() * own.weight, own.bias + own.shortcut_bias,
            own.shortcut_gain};
  }

  DDP_DEVICE void apply(int g, int p, const float4* by) const {
    if constexpr (kIsPooled) {
      pool(g, p, by);
    } else {
      normalise(g, p, by);
    }
  }

  DDP_DEVICE void normalise(int g, int p, const float4* by) const {
    const auto own = this->group(g);
    Pack tile[4];
    Pack others[4]{};
    for (int q = 0; q < 4; ++q) tile[q] = at(op.norm.x, own.row[q], p);
    if (op.norm.shortcut) {
      for (int q = 0; q < 4; ++q) others[q] = at(op.norm.shortcut, own.row[q], p);
    }
    uint32_t passed = 0;
    for (int q = 0; q < 4; ++q) {
      Values z = unpacked(tile[q]);
      const Values other = unpacked(others[q]);
      for (int k = 0; k < kSize; ++k) {
        z[k] = fmaf(z[k] - by[k].x, by[k].y, fmaf(other[k], by[k].w, by[k].z));
        if (z[k] > 0) passed |= 1U << (q * kSize + k);
        if (op.norm.relu) z[k] = rectified(z[k]);
      }
      if (own.is_inside[q]) at(op.norm.y, own.row[q], p) = Layout::packed(z);
    }
    if (op.mask) op.mask.template as<uint32_t>()[g * this->packs + p] = passed;
  }

  // The window's centre is the group's first pixel.
  DDP_DEVICE void pool(int g, int p, const float4* by) const {
    const auto own = this->group(g);
    const auto has_tap = [&](int tap) {
      const int i = own.i + tap / 3 - 1;
      const int j = own.j + tap % 3 - 1;
      return i >= 0 && i < this->height && j >= 0 && j < this->width;
    };
    Pack taps[9];
    for (int t = 0; t < 9; ++t)
      taps[t] =
          at(op.norm.x, own.first + (has_tap(t) ? (t / 3 - 1) * this->width + t % 3 - 1 : 0), p);
    Values largest{};
    uint32_t winners = 0;
    DDP_UNROLL for (int k = 0; k < kSize; ++k) {
      uint32_t winner = 15;
      DDP_UNROLL for (int t = 0; t < 9; ++t) {
        const float z = fmaf(unpacked(taps[t])[k] - by[k].x, by[k].y, by[k].z);
        // A NaN wins, and stays.
        const bool wins = has_tap(t) && !(z <= largest[k]) && largest[k] == largest[k];
        largest[k] = wins ? z : largest[k];
        winner = wins ? t : winner;
      }
      winners |= winner << 4 * k;
    }
    at(op.norm.y, g, p) = Layout::packed(largest);
    if (op.mask) op.mask.template as<uint32_t>()[g * this->packs + p] = winners;
  }

  FusedNorm op;
};

template <bool kIsBf16, bool kIsPooled>
struct NormBackward : NormLayout<kIsBf16, kIsPooled> {
  using Layout = NormLayout<kIsBf16, kIsPooled>;
  using Layout::at, Layout::kSize, Layout::unpacked;
  using Values = typename Layout::Values;

  explicit NormBackward(const FusedNormBackward& op) : Layout(op.norm.x), op(op) {}

  DDP_ANYWHERE static bool sums() { return true; }
  DDP_DEVICE static bool applies() { return true; }
  DDP_DEVICE Values origin(int p) const {
    Values mean;
    for (int k = 0; k < kSize; ++k) mean[k] = op.norm.statistics[BatchNorm::kMean][p * kSize + k];
    return mean;
  }

  // They are added without unpacking, or the compiler spaces their loads out.
  DDP_DEVICE static Pack sum_of(Pack a, Pack b) {
    for (int w = 0; w < 4; ++w) {
      a.at[w] = kIsBf16 ? add_bf16_pairs(a.at[w], b.at[w])
                        : __float_as_uint(__uint_as_float(a.at[w]) + __uint_as_float(b.at[w]));
    }
    return a;
  }

  // The group's x, and the norm's gradient there.
  DDP_DEVICE void load(int g, int p, Pack* x, Pack* dz) const {
    const auto own = this->group(g);
    const auto* mask = op.mask.template as<uint32_t>();
    int from[4];  // rows of dy: with pooling, the four windows that reach the square
    bool is_inside[4];
    uint32_t masks[4];
    for (int q = 0; q < 4; ++q) {
      is_inside[q] = kIsPooled ? own.i + q / 2 * 2 < this->height && own.j + q % 2 * 2 < this->width
                               : own.is_inside[q];
      from[q] = !kIsPooled     ? own.row[q]
                : is_inside[q] ? g + q / 2 * this->pooled_width() + q % 2
                               : g;
      x[q] = at(op.norm.x, own.row[q], p);
      dz[q] = at(op.norm.dy, from[q], p);
      if (kIsPooled) masks[q] = mask[from[q] * this->packs + p];
    }
    if (!kIsPooled) masks[0] = op.mask ? mask[g * this->packs + p] : ~0U;
    if (op.other_dy) {
      for (int q = 0; q < 4; ++q) dz[q] = sum_of(dz[q], at(op.other_dy, from[q], p));
    }
    Values sums[4]{};
    DDP_UNROLL for (int q = 0; q < 4; ++q) {
      const Values gradient = unpacked(dz[q]);
      const uint32_t bits = is_inside[q] ? masks[kIsPooled ? q : 0] : kIsPooled ? ~0U : 0;
      DDP_UNROLL for (int k = 0; k < kSize; ++k) {
        if (!kIsPooled && (bits >> (q * kSize + k) & 1) != 0) sums[q][k] = gradient[k];
        DDP_UNROLL for (int to = 0; to < 4; ++to) {
          const int i = to / 2 + 1 - q / 2 * 2;  // in window q
          const int j = to % 2 + 1 - q % 2 * 2;
          if (kIsPooled && i >= 0 && j >= 0 && (bits >> 4 * k & 15) == 3U * i + j)
            sums[to][k] += gradient[k];
        }
      }
    }
    for (int q = 0; q < 4; ++q) dz[q] = Layout::packed(sums[q]);
  }

  DDP_DEVICE void add(int g, int p, const Values& mean, Values* sums) const {
    Pack x[4], dz[4];
    load(g, p, x, dz);
    const auto own = this->group(g);
    for (int q = 0; q < 4; ++q) {
      if (!kIsPooled && op.dz && own.is_inside[q]) at(op.dz, own.row[q], p) = dz[q];
      const Values value = unpacked(x[q]);
      const Values gradient = unpacked(dz[q]);
      for (int k = 0; k < kSize; ++k) {
        sums[0][k] += gradient[k];
        sums[1][k] += gradient[k] * (value[k] - mean[k]);
      }
    }
  }

  struct Channel {
    float mean, scale, weight;
  };
  DDP_DEVICE Channel channel(int c) const {
    const Tensor& statistics = op.norm.statistics;
    return {statistics[BatchNorm::kMean][c], statistics[BatchNorm::kScale][c],
            op.norm.weight[0][c]};
  }

  // Gives the mean, the gain, and what is taken out of the gradient: its mean, and its part along
  // x.
  DDP_DEVICE float4 finish(int c, const Channel& own, Sums sums) const {
    if (this->rows > 0) sums.second *= own.scale;  // without samples, forward has left no scale
    if (blockIdx.y == 0) op.norm.finish(c, sums);
    const float share = op.norm.training ? 1.0F / this->rows : 0;
    return {own.mean, own.weight * own.scale, static_cast<float>(sums.first) * share,
            static_cast<float>(sums.second) * own.scale * share};
  }

  DDP_DEVICE void apply(int g, int p, const float4* by) const {
    const auto own = this->group(g);
    Pack x[4], dz[4];
    if (kIsPooled || !op.dz) {
      load(g, p, x, dz);
    } else {
      for (int q = 0; q < 4; ++q) {
        x[q] = at(op.norm.x, own.row[q], p);
        dz[q] = at(op.dz, own.row[q], p);
      }
    }
    for (int q = 0; q < 4; ++q) {
      const Values value = unpacked(x[q]);
      Values rest = unpacked(dz[q]);
      for (int k = 0; k < kSize; ++k)
        rest[k] = by[k].y * (rest[k] - by[k].z - by[k].w * (value[k] - by[k].x));
      // A first layer takes its gradient in fp32.
      if (own.is_inside[q])
        store_packed<kSize>(op.norm.dx.data, (own.row[q] * this->packs + p) * kSize,
                            op.norm.dx.type == Tensor::bf16, rest);
    }
  }

  FusedNormBackward op;
};

}  // namespace ddp::cuda

#include "data/preprocessing.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace ddp {
namespace {

constexpr int kWeightBits = 22;

// One side: `extent` pixels are scaled to `scaled`, of which `kept` are taken from the middle.
class Filter {
 public:
  Filter(int extent, int64_t scaled, int kept, bool is_bicubic) {
    const double step = extent / static_cast<double>(scaled);
    const double stretch = std::max(step, 1.0);
    const double reach = stretch * (is_bicubic ? 2 : 1);
    const double skipped = std::nearbyint(static_cast<double>(scaled - kept) / 2);
    std::vector<double> exact;
    for (int i = 0; i < kept; ++i) {
      const double centre = (skipped + i + 0.5) * step;
      const auto first = static_cast<int>(std::max(centre - reach + 0.5, 0.0));
      exact.resize(static_cast<int>(std::min<double>(centre + reach + 0.5, extent)) - first);
      double total = 0;
      for (int j = first; double& weight : exact) {
        total += weight = (is_bicubic ? keys : triangle)(std::abs((j++ - centre + 0.5) / stretch));
      }
      outputs_.push_back({first, static_cast<int>(exact.size())});
      for (const double weight : exact)
        weights_.push_back(std::lround(weight / total * (1 << kWeightBits)));
    }
  }

  // The pixels that it reads.
  int begin() const { return outputs_.front().first; }
  int end() const { return outputs_.back().first + outputs_.back().taps; }

  // (end - begin, length) -> (kept, length). Integers give the same bytes on every processor.
#ifdef __x86_64__
  [[gnu::target_clones("avx2", "default")]]
#endif
  std::vector<uint32_t>
  mix_rows(const std::vector<uint32_t>& pixels) const {
    const size_t bytes = 4 * pixels.size() / (end() - begin());
    std::vector<uint32_t> mixed(outputs_.size() * bytes / 4);
    std::vector<int32_t> scratch(bytes);
    int32_t* __restrict sums = scratch.data();
    auto* __restrict to = reinterpret_cast<uint8_t*>(mixed.data());
    const int32_t* weights = weights_.data();
    for (const auto [first, taps] : outputs_) {
      const auto* __restrict row =
          reinterpret_cast<const uint8_t*>(pixels.data()) + (first - begin()) * bytes;
      std::fill_n(sums, bytes, 1 << (kWeightBits - 1));
      for (int tap = 0; tap < taps; ++tap, row += bytes) {
        const int32_t weight = *weights++;
        for (size_t i = 0; i < bytes; ++i) sums[i] += weight * row[i];
      }
      for (size_t i = 0; i < bytes; ++i) to[i] = std::clamp(sums[i] >> kWeightBits, 0, 255);
      to += bytes;
    }
    return mixed;
  }

 private:
  static double triangle(double x) { return std::max(1 - x, 0.0); }
  static double keys(double x) {
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) / -2 : 0;
  }

  struct Output {
    int first;
    int taps;
  };
  std::vector<Output> outputs_;
  std::vector<int32_t> weights_;
};

// Of pixels of four bytes, a few rows at a time, which stay in the cache.
std::vector<uint32_t> transposed_pixels(const void* first, size_t rows, size_t cols,
                                        size_t stride) {
  constexpr size_t kRows = 16;
  std::vector<uint32_t> turned(rows * cols);
  for (size_t top = 0; top < rows; top += kRows) {
    for (size_t c = 0; c < cols; ++c) {
      for (size_t r = top; r < std::min(top + kRows, rows); ++r) {
        std::memcpy(&turned[c * rows + r], static_cast<const char*>(first) + 4 * (r * stride + c),
                    4);
      }
    }
  }
  return turned;
}

// Before the centre crop. timm rounds down for a square input, and to the nearest for another.
std::pair<int64_t, int64_t> scaled_size(Box box, const Preprocessing& to) {
  if (to.crop_pct == 0) return {to.height, to.width};
  const auto height = static_cast<int64_t>(to.height / to.crop_pct);
  const auto width = static_cast<int64_t>(to.width / to.crop_pct);
  const int short_side = std::min(box.height, box.width);
  if (height == width) return {height * box.height / short_side, width * box.width / short_side};
  const double ratio =
      std::min(box.height / static_cast<double>(height), box.width / static_cast<double>(width));
  return {std::llrint(box.height / ratio), std::llrint(box.width / ratio)};
}

}  // namespace

// Across first, as Pillow does. Turned on its side, that pass too runs along whole rows.
Image preprocessed(const Raster& raster, const Preprocessing& to, bool is_box) {
  const Box box = raster.part.value();
  const auto [height, width] =
      is_box ? std::pair<int64_t, int64_t>(to.height, to.width) : scaled_size(box, to);
  const Filter down(box.height, height, to.height, to.is_bicubic);
  const Filter across(box.width, width, to.width, to.is_bicubic);
  const size_t rows = down.end() - down.begin();
  const size_t corner = (box.top + down.begin()) * raster.width + box.left + across.begin();
  std::vector<uint32_t> pixels = transposed_pixels(&raster.rgba[4 * corner], rows,
                                                   across.end() - across.begin(), raster.width);
  pixels = across.mix_rows(pixels);
  pixels = down.mix_rows(transposed_pixels(pixels.data(), to.width, rows, rows));

  Image image{3, to.height, to.width, std::vector<uint8_t>(3 * pixels.size())};
  const size_t area = pixels.size();
  const uint32_t* __restrict packed = pixels.data();
  for (size_t c = 0; c < 3; ++c) {
    uint8_t* __restrict plane = &image.pixels[c * area];
    for (size_t i = 0; i < area; ++i) plane[i] = packed[i] >> 8 * c;
  }
  return image;
}

Image preprocessed(Image image, const Preprocessing& to, std::optional<Box> box) {
  if (image.channels > to.channels) image = with_channels(std::move(image), to.channels);
  if (!box && to.is_plain_squash())
    return with_channels(resized(std::move(image), to.height, to.width), to.channels);
  Raster raster(image.height, image.width);
  for (size_t c = 0; c < 3; ++c) {
    const uint8_t* plane = &image.pixels[c % image.channels * image.area()];
    for (size_t i = 0; i < image.area(); ++i) raster.rgba[4 * i + c] = plane[i];
  }
  raster.part = box.value_or(Box{0, 0, image.height, image.width});
  return with_channels(preprocessed(raster, to, box.has_value()), to.channels);
}

}  // namespace ddp

#include "app/data/preprocessing.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace ddp {
namespace {

constexpr int kWeightBits = 22;

using Pixels = std::unique_ptr<uint32_t[]>;  // of four bytes each

double bilinear_kernel(double x) { return std::max(1 - x, 0.0); }
double bicubic_kernel(double x) {
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) / -2 : 0;
}

// Along one axis, `extent` pixels are scaled to `scaled`, of which `kept` are taken from the
// middle.
class Filter {
 public:
  Filter(int extent, int64_t scaled, int kept, bool is_bicubic) {
    const auto skipped =
        static_cast<int64_t>(std::nearbyint(static_cast<double>(scaled - kept) / 2));
    FilterTaps taps;
    for (int i = 0; i < kept; ++i) {
      taps.place(extent, scaled, skipped + i, is_bicubic);
      outputs_.push_back({taps.first, static_cast<int>(taps.weights.size())});
      for (const double weight : taps.weights)
        weights_.push_back(std::lround(weight * (1 << kWeightBits)));
    }
  }

  // The pixels that it reads.
  int begin() const { return outputs_.front().first; }
  int end() const { return outputs_.back().first + outputs_.back().taps; }

  // (end - begin, length) -> (kept, length). Integers give the same bytes on every processor.
#ifdef __x86_64__
  [[gnu::target_clones("avx2", "default")]]
#endif
  Pixels
  mix_rows(const Pixels& pixels, size_t length) const {
    const size_t bytes = 4 * length;
    Pixels mixed(new uint32_t[outputs_.size() * length]);
    std::vector<int32_t> scratch(bytes);
    int32_t* __restrict sums = scratch.data();
    auto* __restrict to = reinterpret_cast<uint8_t*>(mixed.get());
    const int32_t* weights = weights_.data();
    for (const auto [first, taps] : outputs_) {
      const auto* __restrict row =
          reinterpret_cast<const uint8_t*>(&pixels[(first - begin()) * length]);
      const int32_t first_weight = *weights++;
      for (size_t i = 0; i < bytes; ++i) sums[i] = first_weight * row[i] + (1 << (kWeightBits - 1));
      for (int tap = 1; tap < taps; ++tap) {
        const int32_t weight = *weights++;
        row += bytes;
        for (size_t i = 0; i < bytes; ++i) sums[i] += weight * row[i];
      }
      for (size_t i = 0; i < bytes; ++i) to[i] = std::clamp(sums[i] >> kWeightBits, 0, 255);
      to += bytes;
    }
    return mixed;
  }

 private:
  struct Output {
    int first;
    int taps;
  };
  std::vector<Output> outputs_;
  std::vector<int32_t> weights_;
};

using FourPixels [[gnu::vector_size(16)]] = uint32_t;

// Compilers make shuffles of these.
FourPixels interleaved_low(FourPixels a, FourPixels b) {
  return FourPixels{a[0], b[0], a[1], b[1]};
}
FourPixels interleaved_high(FourPixels a, FourPixels b) {
  return FourPixels{a[2], b[2], a[3], b[3]};
}

// The strides are in pixels.
void transpose_tile(const char* from, size_t from_stride, uint32_t* to, size_t to_stride) {
  FourPixels tile[4];
  for (size_t i = 0; i < 4; ++i) std::memcpy(&tile[i], from + 4 * i * from_stride, sizeof tile[i]);
  for (int round = 0; round < 2; ++round) {
    const FourPixels mixed[]{interleaved_low(tile[0], tile[2]), interleaved_high(tile[0], tile[2]),
                             interleaved_low(tile[1], tile[3]), interleaved_high(tile[1], tile[3])};
    for (size_t i = 0; i < 4; ++i) tile[i] = mixed[i];
  }
  for (size_t j = 0; j < 4; ++j) std::memcpy(to + j * to_stride, &tile[j], sizeof tile[j]);
}

// In tiles of four by four, of which the last ones overlap their neighbours.
Pixels transposed_pixels(const void* first, size_t rows, size_t cols, size_t stride) {
  Pixels transposed(new uint32_t[rows * cols]);
  uint32_t* const to = transposed.get();
  const size_t side = std::min(rows, cols) >= 4 ? 4 : 1;
  for (size_t c = 0; c < cols; c += side) {
    for (size_t r = 0; r < rows; r += side) {
      const size_t top = std::min(r, rows - side);
      const size_t left = std::min(c, cols - side);
      const char* from = static_cast<const char*>(first) + 4 * (top * stride + left);
      if (side == 4) {
        transpose_tile(from, stride, to + left * rows + top, rows);
      } else {
        std::memcpy(to + left * rows + top, from, 4);
      }
    }
  }
  return transposed;
}

// The size before the centre crop. timm rounds down for a square input, and to the nearest for
// another.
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

void FilterTaps::place(int extent, int64_t scaled, int64_t index, bool is_bicubic) {
  const double step = extent / static_cast<double>(scaled);
  const double stretch = std::max(step, 1.0);
  const double reach = stretch * (is_bicubic ? 2 : 1);
  const double centre = (static_cast<double>(index) + 0.5) * step;
  first = static_cast<int>(std::max(centre - reach + 0.5, 0.0));
  weights.resize(static_cast<int>(std::min<double>(centre + reach + 0.5, extent)) - first);
  double total = 0;
  for (int j = first; double& weight : weights) {
    const double distance = std::abs((j++ - centre + 0.5) / stretch);
    weight = is_bicubic ? bicubic_kernel(distance) : bilinear_kernel(distance);
    total += weight;
  }
  for (double& weight : weights) weight /= total;
}

// The horizontal pass comes first, as in Pillow. It runs on the transpose, so that it too mixes
// rows.
Image preprocessed(const Raster& raster, const Preprocessing& to, bool is_box) {
  const Box box = raster.part.value();
  const auto [height, width] =
      is_box ? std::pair<int64_t, int64_t>(to.height, to.width) : scaled_size(box, to);
  const Filter down(box.height, height, to.height, to.is_bicubic);
  const Filter across(box.width, width, to.width, to.is_bicubic);
  const size_t rows = down.end() - down.begin();
  const size_t corner = (box.top + down.begin()) * raster.width + box.left + across.begin();
  Pixels pixels = transposed_pixels(&raster.rgba[4 * corner], rows, across.end() - across.begin(),
                                    raster.width);
  pixels = across.mix_rows(pixels, rows);
  pixels = down.mix_rows(transposed_pixels(pixels.get(), to.width, rows, rows), to.width);

  const size_t area = static_cast<size_t>(to.height) * to.width;
  Image image{3, to.height, to.width, std::vector<uint8_t>(3 * area)};
  const uint32_t* __restrict packed = pixels.get();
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

#include "app/data/augmentation.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace ddp {
namespace {

std::vector<uint8_t> brightness_of(const Image& image) {
  if (image.channels != 3) return image.pixels;
  const size_t area = image.area();
  const uint8_t* red = image.pixels.data();
  std::vector<uint8_t> grey(area);
  for (size_t i = 0; i < area; ++i) {
    grey[i] = (19595 * red[i] + 38470 * red[area + i] + 7471 * red[2 * area + i] + 0x8000) >> 16;
  }
  return grey;
}

// Moves each channel away from `base`, or towards it.
void enhance(Image& image, const std::vector<uint8_t>& base, float factor) {
  const size_t area = base.size();
  const uint8_t* from = base.data();
  for (size_t first = 0; first < image.pixels.size(); first += area) {
    uint8_t* plane = &image.pixels[first];
    for (size_t i = 0; i < area; ++i) {
      plane[i] = std::clamp(static_cast<int>(from[i] + factor * (plane[i] - from[i])), 0, 255);
    }
  }
}

}  // namespace

Box RandomCrop::box(int height, int width, Draws draws) const {
  const auto rounded = [](double x) { return static_cast<int>(std::lrint(std::min(x, 1e9))); };
  for (int tries = 0; tries < 10; ++tries) {
    const double area = draws.between(scale[0], scale[1]) * height * width;
    const double aspect = std::exp(draws.between(std::log(ratio[0]), std::log(ratio[1])));
    const int rows = rounded(std::sqrt(area / aspect));
    const int cols = rounded(std::sqrt(area * aspect));
    if (rows < 1 || cols < 1 || rows > height || cols > width) continue;
    const int top = draws.below(height - rows + 1);
    const int left = draws.below(width - cols + 1);
    return {top, left, rows, cols};
  }
  const int rows = std::clamp(rounded(width / ratio[0]), 1, height);
  const int cols = std::clamp(rounded(height * ratio[1]), 1, width);
  return {(height - rows) / 2, (width - cols) / 2, rows, cols};
}

void jitter_colours(Image& image, double amount, Draws draws) {
  enum Kind { brightness, contrast, saturation };
  std::array order{brightness, contrast, saturation};
  for (int i = 2; i > 0; --i) std::swap(order[i], order[draws.below(i + 1)]);
  for (const Kind kind : order) {
    std::vector<uint8_t> base =
        kind == brightness ? std::vector<uint8_t>(image.area()) : brightness_of(image);
    if (kind == contrast) {
      const size_t sum = std::accumulate(base.begin(), base.end(), size_t{0});
      std::ranges::fill(base, (2 * sum + base.size()) / (2 * base.size()));
    }
    enhance(image, base, static_cast<float>(draws.between(std::max(1 - amount, 0.0), 1 + amount)));
  }
}

}  // namespace ddp

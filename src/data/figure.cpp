#include "data/figure.h"

#include <algorithm>
#include <cmath>

namespace ddp {
namespace {

template <class T>
T median_of(std::vector<T> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

int edge_brightness(const Picture& picture) {
  std::vector<uint8_t> edge;
  for (int row = 0; row < picture.height; ++row) {
    const bool whole = row == 0 || row == picture.height - 1;
    for (int col = 0; col < picture.width; col += whole ? 1 : std::max(picture.width - 1, 1)) {
      edge.push_back(picture.pixels[row * picture.width + col]);
    }
  }
  return median_of(edge);
}

// The part of a picture from (top, left) on, with black where it reaches outside.
Picture cut_out(const Picture& from, int top, int left, int height, int width) {
  Picture part{1, height, width, std::vector<uint8_t>(static_cast<size_t>(height) * width)};
  for (int row = std::max(-top, 0); row < std::min(height, from.height - top); ++row) {
    for (int col = std::max(-left, 0); col < std::min(width, from.width - left); ++col) {
      part.pixels[row * width + col] = from.pixels[(top + row) * from.width + left + col];
    }
  }
  return part;
}

// The least part that has all that is not black, or the whole if nothing is.
Picture cropped(const Picture& picture) {
  int top = picture.height;
  int left = picture.width;
  int bottom = -1;
  int right = -1;
  for (int i = 0; i < std::ssize(picture.pixels); ++i) {
    if (picture.pixels[i] == 0) continue;
    top = std::min(top, i / picture.width);
    bottom = i / picture.width;
    left = std::min(left, i % picture.width);
    right = std::max(right, i % picture.width);
  }
  return bottom < 0 ? picture : cut_out(picture, top, left, bottom - top + 1, right - left + 1);
}

Picture fitted(const Picture& picture, double height, double width) {
  const double scale = std::min(height / picture.height, width / picture.width);
  const auto scaled = [&](int extent) {
    return std::max(1, static_cast<int>(std::lround(scale * extent)));
  };
  return resized(picture, scaled(picture.height), scaled(picture.width));
}

// Paper and its shadows become black, and the strongest ink white.
void stretch_contrast(Picture& picture) {
  const int paper = edge_brightness(picture);
  const int ink =
      is_on_paper(picture) ? std::ranges::min(picture.pixels) : std::ranges::max(picture.pixels);
  for (uint8_t& pixel : picture.pixels) {
    const double strength = ink == paper ? 0 : static_cast<double>(pixel - paper) / (ink - paper);
    pixel = static_cast<uint8_t>(255 * std::clamp((strength - 0.25) / 0.6, 0.0, 1.0));
  }
}

// A pen's line would all but vanish in a small image. MNIST's are an eighth of the figure wide.
Picture thickened(const Picture& picture) {
  double area = 0;
  double outline = 1;
  const Picture framed = cut_out(picture, -1, -1, picture.height + 2, picture.width + 2);
  for (size_t i = framed.width; i < framed.area(); ++i) {
    area += framed.pixels[i];
    outline += std::hypot(framed.pixels[i] - framed.pixels[i - 1],
                          framed.pixels[i] - framed.pixels[i - framed.width]);
  }
  const double lacking = std::max(picture.height, picture.width) / 8.0 - 2 * area / outline;
  const int reach = std::max(0, static_cast<int>(lacking / 2));
  Picture thick =
      cut_out(picture, -reach, -reach, picture.height + 2 * reach, picture.width + 2 * reach);
  for (int down = 0; down <= 2 * reach; ++down) {
    for (int right = 0; right <= 2 * reach; ++right) {
      if (std::hypot(down - reach, right - reach) > reach) continue;
      const Picture moved = cut_out(picture, -down, -right, thick.height, thick.width);
      std::ranges::transform(thick.pixels, moved.pixels, thick.pixels.begin(), std::ranges::max);
    }
  }
  return thick;
}

}  // namespace

double figure_size(const Dataset& data) {
  if (data.channels != 1) return 0;
  std::vector<double> sizes;
  for (int i = 0; i < data.count; i += 1 + data.count / 100) {
    const Picture picture{1, data.height, data.width, {data.image(i), data.image(i + 1)}};
    const Picture figure = cropped(picture);
    const double size =
        std::max(1.0 * figure.height / data.height, 1.0 * figure.width / data.width);
    sizes.push_back(edge_brightness(picture) == 0 ? size : 0);
  }
  return median_of(sizes);
}

bool is_on_paper(const Picture& picture) {
  const auto [darkest, lightest] = std::ranges::minmax(picture.pixels);
  return 2 * edge_brightness(picture) > darkest + lightest;
}

Picture as_figure(Picture picture, int height, int width, double size) {
  if (std::max(picture.height, picture.width) > 512) picture = fitted(picture, 512, 512);
  stretch_contrast(picture);
  picture = fitted(thickened(fitted(cropped(picture), 128, 128)), size * height, size * width);

  // Its centre of mass goes to the middle, as far as it then still fits.
  double mass = 1e-9;
  double rows = 0;
  double cols = 0;
  for (int i = 0; i < std::ssize(picture.pixels); ++i) {
    const int row = i / picture.width;
    mass += picture.pixels[i];
    rows += picture.pixels[i] * row;
    cols += picture.pixels[i] * (i % picture.width);
  }
  const auto start = [](double centre, int own, int whole) {
    return std::clamp(static_cast<int>(std::lround(centre - whole / 2.0)), own - whole, 0);
  };
  return cut_out(picture, start(rows / mass, picture.height, height),
                 start(cols / mass, picture.width, width), height, width);
}

}  // namespace ddp

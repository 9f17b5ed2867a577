#include "app/data/figure.h"

#include <algorithm>
#include <cmath>

#include "app/data/bad_files.h"
#include "app/data/image_reader.h"

namespace ddp {
namespace {

template <class T>
T median_of(std::vector<T> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

int edge_brightness(const Image& image) {
  std::vector<uint8_t> edge;
  for (int row = 0; row < image.height; ++row) {
    const bool whole = row == 0 || row == image.height - 1;
    for (int col = 0; col < image.width; col += whole ? 1 : std::max(image.width - 1, 1)) {
      edge.push_back(image.pixels[row * image.width + col]);
    }
  }
  return median_of(edge);
}

// The part of an image from (top, left) on, with black where it reaches outside.
Image cut_out(const Image& from, int top, int left, int height, int width) {
  Image part{1, height, width, std::vector<uint8_t>(static_cast<size_t>(height) * width)};
  for (int row = std::max(-top, 0); row < std::min(height, from.height - top); ++row) {
    for (int col = std::max(-left, 0); col < std::min(width, from.width - left); ++col) {
      part.pixels[row * width + col] = from.pixels[(top + row) * from.width + left + col];
    }
  }
  return part;
}

// The bounding box of all that is not black, or the whole image if all of it is black.
Image cropped(const Image& image) {
  int top = image.height;
  int left = image.width;
  int bottom = -1;
  int right = -1;
  for (int i = 0; i < std::ssize(image.pixels); ++i) {
    if (image.pixels[i] == 0) continue;
    top = std::min(top, i / image.width);
    bottom = i / image.width;
    left = std::min(left, i % image.width);
    right = std::max(right, i % image.width);
  }
  return bottom < 0 ? image : cut_out(image, top, left, bottom - top + 1, right - left + 1);
}

Image fitted(const Image& image, double height, double width) {
  const double scale = std::min(height / image.height, width / image.width);
  const auto scaled = [&](int extent) {
    return std::max(1, static_cast<int>(std::lround(scale * extent)));
  };
  return resized(image, scaled(image.height), scaled(image.width));
}

// Paper and its shadows become black, and the strongest ink white.
void stretch_contrast(Image& image) {
  const int paper = edge_brightness(image);
  const int ink =
      is_on_paper(image) ? std::ranges::min(image.pixels) : std::ranges::max(image.pixels);
  for (uint8_t& pixel : image.pixels) {
    const double strength = ink == paper ? 0 : static_cast<double>(pixel - paper) / (ink - paper);
    pixel = static_cast<uint8_t>(255 * std::clamp((strength - 0.25) / 0.6, 0.0, 1.0));
  }
}

// A pen's line would all but vanish in a small image. MNIST's are an eighth of the figure wide.
Image thickened(const Image& image) {
  double area = 0;
  double outline = 1;
  const Image framed = cut_out(image, -1, -1, image.height + 2, image.width + 2);
  for (size_t i = framed.width; i < framed.area(); ++i) {
    area += framed.pixels[i];
    outline += std::hypot(framed.pixels[i] - framed.pixels[i - 1],
                          framed.pixels[i] - framed.pixels[i - framed.width]);
  }
  const double lacking = std::max(image.height, image.width) / 8.0 - 2 * area / outline;
  const int reach = std::max(0, static_cast<int>(lacking / 2));
  Image thick = cut_out(image, -reach, -reach, image.height + 2 * reach, image.width + 2 * reach);
  for (int down = 0; down <= 2 * reach; ++down) {
    for (int right = 0; right <= 2 * reach; ++right) {
      if (std::hypot(down - reach, right - reach) > reach) continue;
      const Image moved = cut_out(image, -down, -right, thick.height, thick.width);
      std::ranges::transform(thick.pixels, moved.pixels, thick.pixels.begin(), std::ranges::max);
    }
  }
  return thick;
}

}  // namespace

double figure_size(const Dataset& data) {
  if (data.input()[0] != 1) return 0;
  ImageReader reader(data);
  std::vector<double> sizes;
  for (int i = 0; i < data.count; i += 1 + data.count / 100) {
    Image image;
    BadFiles().attempt(i, [&] { image = reader.read(i); });  // a bad file is reported later
    if (image.height == 0) continue;
    const Image figure = cropped(image);
    const double size =
        std::max(1.0 * figure.height / image.height, 1.0 * figure.width / image.width);
    sizes.push_back(edge_brightness(image) == 0 ? size : 0);
  }
  return sizes.empty() ? 0 : median_of(sizes);
}

bool is_on_paper(const Image& image) {
  const auto [darkest, lightest] = std::ranges::minmax(image.pixels);
  return 2 * edge_brightness(image) > darkest + lightest;
}

Image as_figure(Image image, int height, int width, double size) {
  if (std::max(image.height, image.width) > 512) image = fitted(image, 512, 512);
  stretch_contrast(image);
  image = fitted(thickened(fitted(cropped(image), 128, 128)), size * height, size * width);

  // Its centre of mass goes to the middle, as far as it then still fits.
  double mass = 1e-9;
  double rows = 0;
  double cols = 0;
  for (int i = 0; i < std::ssize(image.pixels); ++i) {
    const int row = i / image.width;
    mass += image.pixels[i];
    rows += image.pixels[i] * row;
    cols += image.pixels[i] * (i % image.width);
  }
  const auto start = [](double centre, int own, int whole) {
    return std::clamp(static_cast<int>(std::lround(centre - whole / 2.0)), own - whole, 0);
  };
  return cut_out(image, start(rows / mass, image.height, height),
                 start(cols / mass, image.width, width), height, width);
}

}  // namespace ddp

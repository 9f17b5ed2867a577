// A convolution of small images as matrix products, whose rows are the samples. On a 2x2 image a
// 3x3 filter has five of its nine taps in the padding, and on 1x1 eight. These products leave them
// out.
#pragma once

#include "nn/images/ops.h"

namespace ddp {

// Some columns of a row-major matrix.
struct Columns {
  float* data;
  int rows;
  int cols;
  std::ptrdiff_t stride;
  bool transposed = false;  // as a factor

  Columns t() const { return {data, rows, cols, stride, true}; }
  int inner() const { return transposed ? rows : cols; }
};

inline Columns columns_of(Matrix m) { return {m.data, m.rows, m.cols, m.stride()}; }

// Where one row of the filter, placed for one pixel of y, meets x. With channels last, its taps are
// neighbours in both x and the weights.
struct Overlap {
  std::ptrdiff_t x;  // offsets within a sample, and within a filter
  std::ptrdiff_t y;
  std::ptrdiff_t weight;
  int length;
  bool first;  // for its pixel

  Columns of_x(Images all) const { return {all.data + x, all.count, length, all.features()}; }
  Columns of_y(Images all) const { return {all.data + y, all.count, all.channels, all.features()}; }
  Columns of_filters(float* all, Window window, int in, int out) const {
    return {all + weight, out, length, std::ptrdiff_t{in} * window.size * window.size};
  }
};

template <class Visit>
void for_each_overlap(Window window, ImageShape x, ImageShape y, const Visit& visit) {
  for (int row = 0; row < y.height; ++row) {
    for (int col = 0; col < y.width; ++col) {
      const int left = window.begin(col);
      for (int x_row = window.begin(row); x_row < window.end(row, x.height); ++x_row) {
        visit(Overlap{(x_row * x.width + left) * std::ptrdiff_t{x.channels},
                      (row * y.width + col) * std::ptrdiff_t{y.channels},
                      window.tap(row, col, x_row, left) * std::ptrdiff_t{x.channels},
                      (window.end(col, x.width) - left) * x.channels, x_row == window.begin(row)});
      }
    }
  }
}

// multiply(a, b, keep, c) makes c = a b + (keep ? c : 0). There is no bias.
template <class Multiply>
void small_conv_forward(const ConvParams& layer, Images x, Images y, const Multiply& multiply) {
  for_each_overlap(layer.window, x, y, [&](const Overlap& part) {
    const Columns weight = part.of_filters(layer.weight, layer.window, x.channels, y.channels);
    multiply(part.of_x(x), weight.t(), !part.first, part.of_y(y));
  });
}

// Adds to dx and dweight.
template <class Multiply>
void small_conv_backward(const ConvParams& layer, Images x, Images dy, Images dx,
                         const Multiply& multiply) {
  for_each_overlap(layer.window, x, dy, [&](const Overlap& part) {
    const auto filters = [&](float* all) {
      return part.of_filters(all, layer.window, x.channels, dy.channels);
    };
    if (dx.data != nullptr) multiply(part.of_y(dy), filters(layer.weight), true, part.of_x(dx));
    multiply(part.of_y(dy).t(), part.of_x(x), true, filters(layer.dweight));
  });
}

}  // namespace ddp

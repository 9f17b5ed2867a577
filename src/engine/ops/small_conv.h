// A convolution of small images as matrix products, whose rows are the samples. On a 2x2 image a
// 3x3 filter has five of its nine taps in the padding, and on 1x1 eight. These products leave them
// out.
#pragma once

#include "engine/ops/convolution.h"
#include "engine/ops/linear.h"

namespace ddp {

// Where one row of the filter, placed for one pixel of y, meets x. With channels last, its taps are
// neighbours in both x and the weights.
struct Overlap {
  int x, y, tap;  // the first pixel of each, within a sample or a filter
  int pixels;
  bool is_first;  // for its pixel of y

  static Tensor columns(Tensor all, int first, int count) {
    return matrix_at(all.address(first), all.count(), count * all.cols(), all.area() * all.cols())
        .with_type(all.type);
  }
  Tensor of_x(Tensor all) const { return columns(all, x, pixels); }
  Tensor of_y(Tensor all) const { return columns(all, y, 1); }
  Tensor of_filters(Tensor all) const { return columns(all, tap, pixels); }
};

template <class Visit>
void for_each_overlap(Window window, Tensor x, Tensor y, const Visit& visit) {
  for (int pixel = 0; pixel < y.area(); ++pixel) {
    const auto [n, row, col] = Pixel(y, pixel);
    const int left = window.begin(col);
    for (int x_row = window.begin(row); x_row < window.end(row, x.height()); ++x_row) {
      visit(Overlap{x_row * x.width() + left, pixel, window.tap(row, col, x_row, left),
                    window.end(col, x.width()) - left, x_row == window.begin(row)});
    }
  }
}

// library.multiply(a, b, keep, c) makes c = a b + (keep ? c : 0). The bias is left out.
template <class Library>
void small_conv(const Conv& op, Library& library) {
  for_each_overlap(op.window, op.x, op.y, [&](const Overlap& part) {
    library.multiply({part.of_x(op.x)}, transposed(part.of_filters(op.weight)), !part.is_first,
                     part.of_y(op.y));
  });
}

// Adds to dx and dweight.
template <class Library>
void small_conv(const ConvBackward& op, Library& library) {
  for_each_overlap(op.window, op.x, op.dy, [&](const Overlap& part) {
    const Tensor dy = part.of_y(op.dy);
    if (op.dx) library.multiply({dy}, {part.of_filters(op.weight)}, true, part.of_x(op.dx));
    if (op.dweight)
      library.multiply(transposed(dy), {part.of_x(op.x)}, true, part.of_filters(op.dweight));
  });
}

}  // namespace ddp

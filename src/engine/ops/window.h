#pragma once

#include "engine/ops/signature.h"

namespace ddp {

// A square that slides over an image, as in Conv2d and MaxPool2d.
struct Window {
  int size = 1;
  int stride = 1;
  int pad = 0;

  // Along one side: the extent of the output, and where in the input its pixel i starts.
  DDP_ANYWHERE int outputs(int extent) const { return (extent + 2 * pad - size + stride) / stride; }
  DDP_ANYWHERE int start(int i) const { return i * stride - pad; }

  // The part of that pixel's window which lies within the image, and not in the padding.
  DDP_ANYWHERE int begin(int i) const { return start(i) > 0 ? start(i) : 0; }
  DDP_ANYWHERE int end(int i, int extent) const {
    return start(i) + size < extent ? start(i) + size : extent;
  }

  // The index of an input's pixel within the window of the output's pixel (row, col).
  DDP_ANYWHERE int tap(int row, int col, int x_row, int x_col) const {
    return (x_row - start(row)) * size + x_col - start(col);
  }
};

// The sample, row and column of a pixel, from its index among all pixels of some images.
struct Pixel {
  DDP_ANYWHERE Pixel(const Tensor& images, int r)
      : n(r / images.area()), row(r / images.width() % images.height()), col(r % images.width()) {}

  // Calls visit(pixel of x, tap) where this pixel's window covers x and not its padding.
  template <class Visit>
  DDP_ANYWHERE void for_each_tap(Window window, const Tensor& x, const Visit& visit) const {
    for (int r = window.begin(row); r < window.end(row, x.height()); ++r) {
      for (int c = window.begin(col); c < window.end(col, x.width()); ++c) {
        visit((n * x.height() + r) * x.width() + c, window.tap(row, col, r, c));
      }
    }
  }

  int n, row, col;
};

}  // namespace ddp

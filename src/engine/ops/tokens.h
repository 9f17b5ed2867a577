// Between images and sequences of tokens, (count, tokens, cols).
#pragma once

#include "engine/ops/loops.h"

namespace ddp {

// A token for each square of the image, in row order. Its columns are in a filter's order.
struct Patches {
  int size;
  Tensor images;
  Tensor tokens;          // (count, patches, size x size x channels)
  bool backward = false;  // from the tokens to the images

  auto arguments() { return std::tie(images, tokens); }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(tokens.rows() * size, size * images.cols(), *this);
  }

  // One line of a patch, which lies in one piece on both sides.
  template <class Lanes>
  DDP_ANYWHERE void row(int line, Lanes lanes) const {
    const int token = line / size;
    const int across = images.width() / size;
    const int pixel =
        (token / across * size + line % size) * images.width() + token % across * size;
    const int length = size * images.cols();
    for (int i = lanes.first, c = line % size * length; i < length; i += lanes.count) {
      backward ? images.set(pixel, i, tokens.at(token, c + i))
               : tokens.set(token, c + i, images.at(pixel, i));
    }
  }
};

// y[n, t] = x[n, t + offset]. Where x has no such token, y gets `filler`, or else zeros.
struct ShiftTokens {
  int offset;
  Tensor x;
  Tensor filler;  // (cols), optional
  Tensor y;

  auto arguments() { return std::tie(x, filler, y); }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(y.rows(), y.cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const int t = r % y.area() + offset;
    const bool inside = t >= 0 && t < x.area();
    for (int c = lanes.first; c < y.cols(); c += lanes.count) {
      y.set(r, c, inside ? x.at(r / y.area() * x.area() + t, c) : filler ? filler[0][c] : 0);
    }
  }
};

// y[n, t] = x[n, t] + table[t]
struct AddPositions {
  static constexpr bool kInPlace = true;
  Tensor x, table, y;

  auto arguments() { return std::tie(x, table, y); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(y, *this);
  }
  DDP_ANYWHERE void element(int r, int c) const {
    y.set(r, c, x.at(r, c) + table[r % y.area()][c]);
  }
};

// dtable[t] = the sum over the samples of dy[n, t]: the gradient of what all samples share.
struct SumSamples {
  Tensor dy;
  Gradient dtable;

  auto arguments() { return std::tie(dy, dtable); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(dtable, *this);
  }
  DDP_ANYWHERE void element(int t, int c) const {
    float sum = 0;
    for (int n = 0; t < dy.area() && n < dy.count(); ++n) sum += dy.at(n * dy.area() + t, c);
    dtable.put(t, c, sum);
  }
};

using TokenOps = std::tuple<Patches, ShiftTokens, AddPositions, SumSamples>;

}  // namespace ddp

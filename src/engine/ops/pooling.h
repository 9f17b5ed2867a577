#pragma once

#include "engine/ops/window.h"

namespace ddp {

struct MaxPool {
  Window window;
  Tensor x, y;
  Tensor taps;        // of y's shape: each window's first largest, or -1 if a ReLU lets none pass
  bool relu = false;  // whether a ReLU before it is fused

  void declare(Signature& op) {
    op.reads(x).writes(y, taps).takes(Signature::kAnyType).includes(relu, "Relu");
  }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(y, *this);
  }

  DDP_ANYWHERE void element(int r, int c) const {
    float largest = relu ? 0 : -INFINITY;
    int winner = -1;
    Pixel(y, r).for_each_tap(window, x, [&](int from, int tap) {
      if (x.at(from, c) <= largest || largest != largest) return;  // a NaN wins, and stays
      largest = x.at(from, c);
      winner = tap;
    });
    y.set(r, c, largest);
    taps.set(r, c, static_cast<float>(winner));
  }
};

// Windows can overlap. So that no two threads add to one place, each element of dx asks the windows
// that cover it.
struct MaxPoolBackward {
  Window window;
  Tensor taps, dy, dx;

  void declare(Signature& op) { op.reads(taps, dy).writes(dx).takes(Signature::kAnyType); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(dx, *this);
  }

  DDP_ANYWHERE int first_to_cover(int pixel) const {
    const int beyond = pixel + window.pad - window.size;
    return beyond < 0 ? 0 : beyond / window.stride + 1;
  }

  DDP_ANYWHERE void element(int r, int c) const {
    const auto [n, row, col] = Pixel(dx, r);
    float sum = 0;
    for (int i = first_to_cover(row); i < dy.height() && window.start(i) <= row; ++i) {
      for (int j = first_to_cover(col); j < dy.width() && window.start(j) <= col; ++j) {
        const int from = (n * dy.height() + i) * dy.width() + j;
        const bool won = taps.at(from, c) == static_cast<float>(window.tap(i, j, row, col));
        sum += won ? dy.at(from, c) : 0;
      }
    }
    dx.set(r, c, sum);
  }
};

// The mean of each sample's rows.
struct Average {
  Tensor x;
  Tensor y;  // (count, channels)

  void declare(Signature& op) { op.reads(x).writes(y).takes(Signature::kAnyType); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(y, *this);
  }

  DDP_ANYWHERE void element(int n, int c) const {
    float sum = 0;
    for (int i = 0; i < x.area(); ++i) sum += x.at(n * x.area() + i, c);
    y.set(n, c, sum / x.area());
  }
};

struct AverageBackward {
  Tensor dy, dx;

  void declare(Signature& op) { op.reads(dy).writes(dx).takes(Signature::kAnyType); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(dx, *this);
  }
  DDP_ANYWHERE void element(int r, int c) const {
    dx.set(r, c, dy.at(r / dx.area(), c) / dx.area());
  }
};

using PoolingOps = std::tuple<MaxPool, MaxPoolBackward, Average, AverageBackward>;

}  // namespace ddp

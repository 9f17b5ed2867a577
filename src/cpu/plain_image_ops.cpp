#include "cpu/plain_image_ops.h"

#include <algorithm>
#include <cmath>

namespace ddp {
namespace {

// Calls visit(pixel of y, pixel of x, tap) wherever a window covers the image and not its padding.
template <class Visit>
void for_each_tap(Window window, Images x, Images y, const Visit& visit) {
  for (ptrdiff_t pixel = 0; pixel < y.pixels(); ++pixel) {
    const ptrdiff_t n = pixel / y.area();
    const auto row = static_cast<int>(pixel / y.width % y.height);
    const auto col = static_cast<int>(pixel % y.width);
    for (int r = window.begin(row); r < window.end(row, x.height); ++r) {
      for (int c = window.begin(col); c < window.end(col, x.width); ++c) {
        visit(pixel, (n * x.height + r) * x.width + c, window.tap(row, col, r, c));
      }
    }
  }
}

// Calls visit(element of x, the same in its row of y).
template <class Visit>
void for_each_feature(Images x, Matrix y, const Visit& visit) {
  for (int n = 0; n < x.count; ++n) {
    for (int c = 0; c < x.channels; ++c) {
      for (int i = 0; i < x.area(); ++i) visit(x.at(n, 0, i)[c], y[n][c * x.area() + i]);
    }
  }
}

ptrdiff_t filter_offset(const ConvParams& layer, Images x, int out, int tap) {
  return (ptrdiff_t{out} * layer.window.size * layer.window.size + tap) * x.channels;
}

}  // namespace

void PlainImageOps::gather(const Batch& batch, Augment augment, Images x, int32_t* labels) {
  for (int n = 0; n < batch.rows; ++n) {
    const InputImage image(batch, n, augment, x);
    for (int c = 0; c < x.channels; ++c) {
      for (int row = 0; row < x.height; ++row) {
        for (int col = 0; col < x.width; ++col) x.at(n, row, col)[c] = image.at(row, col, c);
      }
    }
    labels[n] = label_at(batch.samples, position_of(batch, n));
  }
}

void PlainImageOps::conv_forward(const ConvParams& layer, Images x, Images y) {
  for (ptrdiff_t i = 0; i < y.size(); ++i) {
    y.data[i] = layer.bias != nullptr ? layer.bias[i % y.channels] : 0;
  }
  for_each_tap(layer.window, x, y, [&](ptrdiff_t to, ptrdiff_t from, int tap) {
    for (int o = 0; o < y.channels; ++o) {
      const float* weight = layer.weight + filter_offset(layer, x, o, tap);
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int c = 0; c < x.channels; ++c) sum += weight[c] * x.pixel(from)[c];
      y.pixel(to)[o] += sum;
    }
  });
}

void PlainImageOps::conv_backward(const ConvParams& layer, Images x, Images dy, Images dx,
                                  bool accumulate) {
  if (dx.data != nullptr) std::fill_n(dx.data, dx.size(), 0.0F);
  if (!accumulate) std::fill_n(layer.dweight, layer.weight_count(x, dy), 0.0F);
  for_each_tap(layer.window, x, dy, [&](ptrdiff_t to, ptrdiff_t from, int tap) {
    for (int o = 0; o < dy.channels; ++o) {
      const float gradient = dy.pixel(to)[o];
      const ptrdiff_t filter = filter_offset(layer, x, o, tap);
      for (int c = 0; c < x.channels; ++c) layer.dweight[filter + c] += gradient * x.pixel(from)[c];
      if (dx.data == nullptr) continue;
      for (int c = 0; c < x.channels; ++c) dx.pixel(from)[c] += gradient * layer.weight[filter + c];
    }
  });
  for (int o = 0; layer.bias != nullptr && o < dy.channels; ++o) {
    double sum = accumulate ? layer.dbias[o] : 0;
    for (ptrdiff_t i = 0; i < dy.pixels(); ++i) sum += dy.pixel(i)[o];
    layer.dbias[o] = static_cast<float>(sum);
  }
}

void PlainImageOps::norm_forward(const NormParams& layer, Images x, const float* shortcut, Images y,
                                 bool training) {
  for (int c = 0; c < x.channels && x.count > 0; ++c) {
    if (!training) {
      layer.use_running_statistics(c);
      continue;
    }
    double sum = 0;
    double squares = 0;
    for (ptrdiff_t i = 0; i < x.pixels(); ++i) {
      const double offset = double{x.pixel(i)[c]} - x.data[c];
      sum += offset;
      squares += offset * offset;
    }
    layer.use_batch_statistics(c, x.data[c], sum, squares, x.pixels());
  }
  for (ptrdiff_t i = 0; i < x.size(); ++i) {
    const ptrdiff_t c = i % x.channels;
    float z = (x.data[i] - layer.mean[c]) * layer.scale[c] * layer.weight[c] + layer.bias[c];
    if (shortcut != nullptr) z += shortcut[i];
    y.data[i] = layer.relu && z < 0 ? 0 : z;
  }
}

// Mean and deviation depend on every x too. That takes out of dy its own mean, and its part along
// the normalised x.
void PlainImageOps::norm_backward(const NormParams& layer, Images x, Images y, Images dy,
                                  bool accumulate) {
  for (ptrdiff_t i = 0; layer.relu && i < y.size(); ++i)
    dy.data[i] = y.data[i] > 0 ? dy.data[i] : 0;
  for (int c = 0; c < x.channels; ++c) {
    const auto normalised = [&](ptrdiff_t i) {
      return (double{x.pixel(i)[c]} - layer.mean[c]) * layer.scale[c];
    };
    double dbias = 0;
    double dweight = 0;
    for (ptrdiff_t i = 0; i < x.pixels(); ++i) {
      dbias += dy.pixel(i)[c];
      dweight += dy.pixel(i)[c] * normalised(i);
    }
    for (ptrdiff_t i = 0; i < x.pixels(); ++i) {
      const double rest = dy.pixel(i)[c] - (dbias + dweight * normalised(i)) / x.pixels();
      x.pixel(i)[c] = static_cast<float>(layer.weight[c] * layer.scale[c] * rest);
    }
    layer.dbias[c] = static_cast<float>(dbias + (accumulate ? layer.dbias[c] : 0));
    layer.dweight[c] = static_cast<float>(dweight + (accumulate ? layer.dweight[c] : 0));
  }
}

void PlainImageOps::pool_forward(Window window, Images x, Images y, float* taps) {
  std::fill_n(y.data, y.size(), 0.0F);
  std::fill_n(taps, y.size(), -1.0F);
  for_each_tap(window, x, y, [&](ptrdiff_t to, ptrdiff_t from, int tap) {
    for (int c = 0; c < x.channels; ++c) {
      const float value = x.pixel(from)[c];
      if (!(value > y.pixel(to)[c] || std::isnan(value))) continue;
      y.pixel(to)[c] = value;
      y.in(taps).pixel(to)[c] = static_cast<float>(tap);
    }
  });
}

void PlainImageOps::pool_backward(Window window, Images dy, const float* taps, Images dx) {
  std::fill_n(dx.data, dx.size(), 0.0F);
  for_each_tap(window, dx, dy, [&](ptrdiff_t to, ptrdiff_t from, int tap) {
    for (int c = 0; c < dx.channels; ++c) {
      if (taps[to * dy.channels + c] == static_cast<float>(tap))
        dx.pixel(from)[c] += dy.pixel(to)[c];
    }
  });
}

void PlainImageOps::average_forward(Images x, Images y) {
  std::fill_n(y.data, y.size(), 0.0F);
  for (ptrdiff_t i = 0; i < x.pixels(); ++i) {
    for (int c = 0; c < x.channels; ++c) y.pixel(i / x.area())[c] += x.pixel(i)[c] / x.area();
  }
}

void PlainImageOps::average_backward(Images dy, Images dx) {
  for (ptrdiff_t i = 0; i < dx.pixels(); ++i) {
    for (int c = 0; c < dx.channels; ++c) dx.pixel(i)[c] = dy.pixel(i / dx.area())[c] / dx.area();
  }
}

void PlainImageOps::flatten_forward(Images x, Matrix y) {
  for_each_feature(x, y, [](float in_image, float& in_row) { in_row = in_image; });
}

void PlainImageOps::flatten_backward(Matrix dy, Images dx) {
  for_each_feature(dx, dy, [](float& in_image, float in_row) { in_image = in_row; });
}

void PlainImageOps::add(Images sum, const float* term) {
  for (ptrdiff_t i = 0; i < sum.size(); ++i) sum.data[i] += term[i];
}

}  // namespace ddp

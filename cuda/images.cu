// Kernels for images. Neighbouring threads take neighbouring channels, so that their accesses
// coalesce.
#include "cuda/column_sums.cuh"
#include "cuda/each.cuh"
#include "cuda/image_kernels.h"

namespace ddp::cuda {
namespace {

// An index into some images, taken apart.
struct Element {
  __device__ Element(ImageShape shape, int i)
      : n(i / shape.channels / shape.area()),
        row(i / shape.channels / shape.width % shape.height),
        col(i / shape.channels % shape.width),
        channel(i % shape.channels) {}

  int n;
  int row;
  int col;
  int channel;
};

// A thread for each pixel.
struct Gather {
  Batch batch;
  Augment augment;
  Images x;
  int32_t* labels;

  __device__ void operator()(int i) const {
    const Element at(x, i);
    const InputImage image(batch, at.n, augment, x);
    for (int c = 0; c < x.channels; ++c) x.data[i + c] = image.at(at.row, at.col, c);
    if (at.row == 0 && at.col == 0)
      labels[at.n] = label_at(batch.samples, position_of(batch, at.n));
  }
};

// The term repeats after `period` floats.
struct Add {
  float* sum;
  const float* term;
  int period;

  __device__ void operator()(int i) const {
    Four total = four(sum + i);
    total += four(term + i % period);
    four(sum + i) = total;
  }
};

struct BiasSums {
  const float* dy;
  float* dbias;
  bool accumulate;

  __device__ void add(int i, int /*c*/, Four& sum, Four& /*unused*/) const { sum += four(dy + i); }
  __device__ void finish(int c, float sum, float /*unused*/) const {
    dbias[c] = sum + (accumulate ? dbias[c] : 0);
  }
};

struct PoolForward {
  Window window;
  Images x;
  Images y;
  float* taps;

  __device__ void operator()(int i) const {
    const Element at(y, i);
    Four largest{};
    Four tap{{-1, -1, -1, -1}};
    for (int r = window.begin(at.row); r < window.end(at.row, x.height); ++r) {
      for (int c = window.begin(at.col); c < window.end(at.col, x.width); ++c) {
        const Four value = four(x.at(at.n, r, c) + at.channel);
        for (int k = 0; k < 4; ++k) {
          if (!(value[k] > largest[k] || isnan(value[k]))) continue;
          largest[k] = value[k];
          tap[k] = static_cast<float>(window.tap(at.row, at.col, r, c));
        }
      }
    }
    four(y.data + i) = largest;
    four(taps + i) = tap;
  }
};

// Windows can overlap. So that no two threads add to one place, each element of dx asks the windows
// that cover it.
struct PoolBackward {
  Window window;
  Images dy;
  const float* taps;
  Images dx;

  __device__ int first_to_cover(int place) const {
    const int beyond = place + window.pad - window.size;
    return beyond < 0 ? 0 : beyond / window.stride + 1;
  }

  __device__ void operator()(int i) const {
    const Element at(dx, i);
    Four sum{};
    for (int r = first_to_cover(at.row); r < dy.height && window.start(r) <= at.row; ++r) {
      for (int c = first_to_cover(at.col); c < dy.width && window.start(c) <= at.col; ++c) {
        const float* from = dy.at(at.n, r, c) + at.channel;
        const Four gradient = four(from);
        const Four tap = four(taps + (from - dy.data));
        const auto own = static_cast<float>(window.tap(r, c, at.row, at.col));
        for (int k = 0; k < 4; ++k) sum[k] += tap[k] == own ? gradient[k] : 0;
      }
    }
    four(dx.data + i) = sum;
  }
};

struct AverageForward {
  Images x;
  Images y;

  __device__ void operator()(int i) const {
    const Element at(y, i);
    Four sum{};
    for (int pixel = 0; pixel < x.area(); ++pixel) sum += four(x.at(at.n, 0, pixel) + at.channel);
    for (int k = 0; k < 4; ++k) sum[k] /= x.area();
    four(y.data + i) = sum;
  }
};

struct AverageBackward {
  Images dy;
  Images dx;

  __device__ void operator()(int i) const {
    const Element at(dx, i);
    Four gradient = four(dy.pixel(at.n) + at.channel);
    for (int k = 0; k < 4; ++k) gradient[k] /= dx.area();
    four(dx.data + i) = gradient;
  }
};

// A transposition cannot coalesce on both sides. Each way, the writes do, and the cache serves the
// reads.
struct FlattenForward {
  Images x;
  Matrix y;

  __device__ void operator()(int i) const {
    const int n = i / y.cols;
    const int feature = i % y.cols;
    y[n][feature] = x.at(n, 0, feature % x.area())[feature / x.area()];
  }
};

struct FlattenBackward {
  Matrix dy;
  Images dx;

  __device__ void operator()(int i) const {
    const Element at(dx, i);
    dx.data[i] = dy[at.n][(at.channel * dx.height + at.row) * dx.width + at.col];
  }
};

struct alignas(8) FourBf16 {
  Bf16 values[4];
};

// To the nearest, and on a tie to the even one. A NaN stays one.
struct Narrow {
  const float* from;
  Bf16* to;

  __device__ void operator()(int i) const {
    const Four wide = four(from + i);
    FourBf16 halves{};
    for (int k = 0; k < 4; ++k) {
      const uint32_t bits = __float_as_uint(wide[k]);
      halves.values[k] = isnan(wide[k]) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
    *reinterpret_cast<FourBf16*>(to + i) = halves;
  }
};

struct Widen {
  const Bf16* from;
  float* to;
  bool keep;

  __device__ void operator()(int i) const {
    const FourBf16 halves = *reinterpret_cast<const FourBf16*>(from + i);
    Four wide = keep ? four(to + i) : Four{};
    for (int k = 0; k < 4; ++k) wide[k] += __uint_as_float(uint32_t{halves.values[k]} << 16);
    four(to + i) = wide;
  }
};

}  // namespace

void gather(cudaStream_t stream, const Batch& batch, Augment augment, Images x, int32_t* labels) {
  for_each(stream, x.size(), x.channels, Gather{batch, augment, x, labels});
}

void add_bias(cudaStream_t stream, const float* bias, Images y) {
  for_each(stream, y.size(), 4, Add{y.data, bias, y.channels});
}

void bias_backward(cudaStream_t stream, Images dy, float* dbias, bool accumulate,
                   Scratch* scratch) {
  sum_columns(stream, dy.pixels(), dy.channels, BiasSums{dy.data, dbias, accumulate}, scratch);
}

void add(cudaStream_t stream, Images sum, const float* term) {
  for_each(stream, sum.size(), 4, Add{sum.data, term, static_cast<int>(sum.size())});
}

void pool_forward(cudaStream_t stream, Window window, Images x, Images y, float* taps) {
  for_each(stream, y.size(), 4, PoolForward{window, x, y, taps});
}

void pool_backward(cudaStream_t stream, Window window, Images dy, const float* taps, Images dx) {
  for_each(stream, dx.size(), 4, PoolBackward{window, dy, taps, dx});
}

void average_forward(cudaStream_t stream, Images x, Images y) {
  for_each(stream, y.size(), 4, AverageForward{x, y});
}

void average_backward(cudaStream_t stream, Images dy, Images dx) {
  for_each(stream, dx.size(), 4, AverageBackward{dy, dx});
}

void flatten_forward(cudaStream_t stream, Images x, Matrix y) {
  for_each(stream, x.size(), 1, FlattenForward{x, y});
}

void flatten_backward(cudaStream_t stream, Matrix dy, Images dx) {
  for_each(stream, dx.size(), 1, FlattenBackward{dy, dx});
}

void narrow(cudaStream_t stream, const float* from, size_t count, Bf16* to) {
  for_each(stream, static_cast<ptrdiff_t>(count), 4, Narrow{from, to});
}

void widen(cudaStream_t stream, const Bf16* from, size_t count, bool keep, float* to) {
  for_each(stream, static_cast<ptrdiff_t>(count), 4, Widen{from, to, keep});
}

}  // namespace ddp::cuda

// A 3x3 convolution with a quarter of the products: F(4x4, 3x3) of Lavin and Gray, "Fast Algorithms
// for Convolutional Neural Networks". With x a tile of 6x6 pixels and w a filter,
//   y = A^T [(G w G^T) * (B^T x B)] A
// is a tile of 4x4. Summed over the channels, the elementwise * is a matrix product for each of the
// 36 points. Backward takes the same steps in reverse, with each matrix transposed.

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

template <size_t Rows, size_t Cols>
using Transform = std::array<std::array<float, Cols>, Rows>;

// The transforms evaluate polynomials at 0, ±5/8, ±3/2 and infinity, and interpolate. These points
// round far less than the paper's ±1 and ±2.
constexpr double kNodes[5]{0, 0.625, -0.625, 1.5, -1.5};

// Row j is the powers of node j.
template <size_t Cols>
constexpr Transform<6, Cols> powers_of_nodes(bool divided) {
  Transform<6, Cols> m{};
  for (int j = 0; j < 5; ++j) {
    double power = 1;
    for (int k = 0; k < 5; ++k) power /= divided && k != j ? kNodes[j] - kNodes[k] : 1;
    for (float& element : m[j]) {
      element = static_cast<float>(power);
      power *= kNodes[j];
    }
  }
  m[5][Cols - 1] = 1;
  return m;
}

// Row j is the coefficients of the polynomial whose roots are the other finite nodes.
constexpr Transform<6, 6> other_roots() {
  Transform<6, 6> m{};
  for (int j = 0; j < 6; ++j) {
    m[j][0] = 1;
    for (int k = 0; k < 5; ++k) {
      for (int i = 5; k != j && i >= 0; --i)
        m[j][i] = static_cast<float>((i > 0 ? m[j][i - 1] : 0) - kNodes[k] * m[j][i]);
    }
  }
  return m;
}

template <size_t Rows, size_t Cols>
constexpr Transform<Cols, Rows> transpose(const Transform<Rows, Cols>& m) {
  Transform<Cols, Rows> t{};
  for (size_t i = 0; i < Rows * Cols; ++i) t[i % Cols][i / Cols] = m[i / Cols][i % Cols];
  return t;
}

constexpr auto kA = powers_of_nodes<4>(/*divided=*/false);
constexpr auto kG = powers_of_nodes<3>(/*divided=*/true);
constexpr auto kBT = other_roots();
constexpr auto kAT = transpose(kA);
constexpr auto kGT = transpose(kG);
constexpr auto kB = transpose(kBT);

// put(i, row i of M times the column get(k)). Unrolled, M's zeros and ones cost nothing.
template <const auto& M, class Get, class Put>
HWY_INLINE void transform_column(const Get& get, const Put& put) {
  constexpr int kRows = M.size();
  constexpr int kCols = M[0].size();
  Vec column[kCols];
  DDP_UNROLL for (int k = 0; k < kCols; ++k) column[k] = get(k);
  DDP_UNROLL for (int i = 0; i < kRows; ++i) {
    int first = 0;  // the term to start from: one with the factor 1, if there is any
    DDP_UNROLL for (int k = 0; k < kCols; ++k) first = M[i][first] == 0 || M[i][k] == 1 ? k : first;
    Vec sum = M[i][first] == 1 ? column[first] : hn::Mul(splat(M[i][first]), column[first]);
    DDP_UNROLL for (int k = 0; k < kCols; ++k) {
      if (k == first || M[i][k] == 0) continue;
      sum = M[i][k] == 1 ? hn::Add(sum, column[k]) : hn::MulAdd(splat(M[i][k]), column[k], sum);
    }
    put(i, sum);
  }
}

// M X M^T, for a vector of channels: get(row, col) gives X, and put(row, col, v) takes the result.
template <const auto& M, class Get, class Put>
HWY_INLINE void transform(const Get& get, const Put& put) {
  constexpr int kRows = M.size();
  constexpr int kCols = M[0].size();
  Vec half[kRows][kCols];
  for (int j = 0; j < kCols; ++j) {
    transform_column<M>([&](int k) HWY_ATTR { return get(k, j); },
                        [&](int i, Vec v) HWY_ATTR { half[i][j] = v; });
  }
  for (int i = 0; i < kRows; ++i) {
    transform_column<M>([&](int k) HWY_ATTR { return half[i][k]; },
                        [&](int j, Vec v) HWY_ATTR { put(i, j, v); });
  }
}

// Calls visit(i, sample, row, col) on a range of places, which count through all samples' grids.
template <class Visit>
HWY_INLINE void for_each_place(Range places, int height, int width, const Visit& visit) {
  int n = places.begin / (height * width);
  int row = places.begin / width % height;
  int col = places.begin % width;
  for (int i = 0; i < places.size(); ++i) {
    visit(i, n, row, col);
    if (++col < width) continue;
    col = 0;
    if (++row < height) continue;
    row = 0;
    ++n;
  }
}

// A matrix for each of the 36 points.
struct Points {
  Points(float* data, int rows, int cols) : first(padded_matrix_at(data, rows, cols)) {}

  ptrdiff_t step() const { return first.size() | kRowAlignment; }  // odd, as a row's stride is
  size_t size() const { return 36 * step(); }
  Tensor operator[](int point) const {
    return matrix_at(first[0] + point * step(), first.count(), first.cols(), first.stride);
  }

  // For transform(), at one element of them all.
  HWY_INLINE auto reader(int row, int col) const {
    return [from = first[row] + col, step = step()](int i, int j)
               HWY_ATTR { return load(from + (6 * i + j) * step); };
  }
  HWY_INLINE auto writer(int row, int col) const {
    return [to = first[row] + col, step = step()](int i, int j, Vec v)
               HWY_ATTR { store(v, to + (6 * i + j) * step); };
  }

  Tensor first;
};

// As Patches, but a place is a tile.
class Winograd {
 public:
  static constexpr int kUnit = kStrip;
  static constexpr int kFewest = 2 * kStrip;

  // The transformed filters are four times as large, which pays off only with many pixels.
  static bool suits(Window window, Tensor x, Tensor y) {
    return window.size == 3 && window.stride == 1 && window.pad == 1 && x.is_packed() &&
           y.is_packed() && y.area() > 9 && y.rows() >= std::min(x.cols(), y.cols()) * 4;
  }

  Winograd(Window /*window*/, Tensor x, Tensor weight, Tensor /*y*/) : x_(x), weight_(weight) {}

  int places() const { return tiles_along(x_.height()) * tiles_along(x_.width()); }
  // As many as stay in the cache beside the filters, or else enough to be worth packing those.
  int block() const { return (are_cached() ? 512 / (in() + out()) : 24) * kStrip; }
  size_t shared_floats() const {
    return std::max(Points(nullptr, in(), out()).size(), Points(nullptr, out(), in()).size());
  }
  size_t own_floats(int tiles, bool has_dweight) const {
    return Buffers(*this, nullptr, tiles, has_dweight).size();
  }

  // Forward wants the filters as (in, out), and backward as (out, in).
  void prepare(bool is_forward, float* shared, ThreadPool& pool) {
    filters_ = is_forward ? Points(shared, in(), out()) : Points(shared, out(), in());
    const Points to = filters_;
    const auto transform_rows = [&, weight = weight_](int begin, int end) HWY_ATTR {
      for (int c = 0; c < to.first.cols(); c += kLanes) {
        for (int r = begin; r < end; ++r) {
          const auto tap = [&](int i, int j) HWY_ATTR {
            if (!is_forward) return load(weight.pixel(r, i, j) + c);
            HWY_ALIGN float lanes[kLanes];
            for (int k = 0; k < kLanes; ++k) lanes[k] = weight.pixel(c + k, i, j)[r];
            return load(lanes);
          };
          transform<kG>(tap, to.writer(r, c));
        }
      }
    };
    pool.parallel_for(kWorkPerElement * static_cast<double>(to.size()), to.first.count(),
                      transform_rows);
  }

  void forward(const Conv& op, Range tiles, float* packed, float* scratch) const {
    const Buffers buffers(*this, scratch, tiles.size(), /*has_dweight=*/false);
    gather<kBT>(x_, tiles, buffers.x);
    for (int p = 0; p < 36; ++p)
      multiply(
          {.a = {buffers.x[p]}, .b = {filters_[p]}, .c = buffers.y[p], .is_cached = are_cached()},
          packed);
    scatter<kAT>(buffers.y, tiles, op.y, [bias = op.bias](const float* /*pixel*/, int c) HWY_ATTR {
      return bias ? load(bias[0] + c) : splat(0);
    });
  }

  void backward(const ConvBackward& op, Range tiles, bool is_first, float* packed,
                float* scratch) const {
    const Buffers buffers(*this, scratch, tiles.size(), static_cast<bool>(op.dweight));
    gather<kA>(op.dy, tiles, buffers.y);
    if (op.dweight) gather<kBT>(x_, tiles, buffers.x);
    for (int p = 0; p < 36; ++p) {
      Product product{transposed(buffers.y[p]), {buffers.x[p]}, buffers.dfilters[p]};
      product.keep = !is_first;
      product.is_cached = true;
      if (op.dweight) multiply(product, packed);
      if (op.dx)
        multiply(
            {.a = {buffers.y[p]}, .b = {filters_[p]}, .c = buffers.x[p], .is_cached = are_cached()},
            packed);
    }
    if (!op.dx) return;
    // Its tiles overlap, so they are added up.
    for (int n = (tiles.begin + places() - 1) / places(); n * places() < tiles.end; ++n)
      std::fill_n(op.dx.pixel(n, 0, 0), op.dx.slice(n, 1).size(), 0.0F);
    scatter<kB>(buffers.x, tiles, op.dx,
                [](const float* pixel, int c) HWY_ATTR { return load(pixel + c); });
  }

  void finish(const Gradient dweight, float* scratch) const {
    const Points dfilters(scratch, out(), in());
    for_each_vector({0, out()}, {0, in()}, [&](int r, int c) HWY_ATTR {
      transform<kGT>(dfilters.reader(r, c), [&](int i, int j, Vec v) HWY_ATTR {
        float* to = dweight.pixel(r, i, j) + c;
        if (dweight.accumulate) {
          add_to(to, v);
        } else {
          store(v, to);
        }
      });
    });
  }

 private:
  // A thread's scratch. Backward puts the gradients of x and y in their places.
  struct Buffers {
    Buffers(const Winograd& of, float* scratch, int tiles, bool has_dweight)
        : dfilters(scratch, has_dweight ? of.out() : 0, of.in()),
          x(after(dfilters), tiles, of.in()),
          y(after(x), tiles, of.out()) {}

    static float* after(const Points& points) {
      return points.first.data == nullptr ? nullptr : points.first[0] + points.size();
    }
    size_t size() const { return dfilters.size() + x.size() + y.size(); }

    Points dfilters, x, y;
  };

  static int tiles_along(int pixels) { return (pixels + 3) / 4; }
  int in() const { return x_.cols(); }
  int out() const { return weight_.count(); }
  bool are_cached() const { return in() + out() <= 128; }

  // Calls visit(i, at) on each tile of Size pixels a side. at(row, col) is a pixel, or null
  // outside.
  template <int Size, class Visit>
  HWY_INLINE static void for_each_square(const Tensor images, Range tiles, const Visit& visit) {
    const unsigned height = images.height();
    const unsigned width = images.width();
    for_each_place(tiles, tiles_along(images.height()), tiles_along(images.width()),
                   [&](int i, int n, int row, int col) HWY_ATTR {
                     const int top = 4 * row - (Size - 4) / 2;
                     const int left = 4 * col - (Size - 4) / 2;
                     float* image = images.pixel(n, 0, 0);
                     visit(i, [=](int r, int c) {
                       const unsigned y = top + r;
                       const unsigned x = left + c;
                       return y < height && x < width
                                  ? image + ptrdiff_t{y * width + x} * images.stride
                                  : nullptr;
                     });
                   });
  }

  template <const auto& M>
  static void gather(const Tensor images, Range tiles, const Points to) {
    for_each_square<M[0].size()>(images, tiles, [&](int tile, const auto& at) HWY_ATTR {
      for (int c = 0; c < images.cols(); c += kLanes) {
        const auto get = [&](int i, int j) HWY_ATTR {
          const float* pixel = at(i, j);
          return pixel != nullptr ? load(pixel + c) : splat(0);
        };
        transform<M>(get, to.writer(tile, c));
      }
    });
  }

  // Each pixel becomes its result plus base(pixel, channel).
  template <const auto& M, class Base>
  static void scatter(const Points from, Range tiles, const Tensor images, const Base base) {
    for_each_square<M.size()>(images, tiles, [&](int tile, const auto& at) HWY_ATTR {
      for (int c = 0; c < images.cols(); c += kLanes) {
        transform<M>(from.reader(tile, c), [&](int i, int j, Vec v) HWY_ATTR {
          if (float* pixel = at(i, j)) store(hn::Add(v, base(pixel, c)), pixel + c);
        });
      }
    });
  }

  Tensor x_, weight_;
  Points filters_{nullptr, 0, 0};
};

}  // namespace ddp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

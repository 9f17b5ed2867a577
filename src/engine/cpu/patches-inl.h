// A convolution as matrix products (im2col). The pixels under the window, for one pixel of y, make
// a row of patches. Then it is a linear layer: y = patches weight^T.

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

// A place is a line of one sample's y, and a thread takes a block of places at a time.
class Patches {
 public:
  static constexpr int kUnit = 1;    // a block is a multiple of this
  static constexpr int kFewest = 1;  // places that are worth a weight gradient of their own

  Patches(Window window, Tensor x, Tensor weight, Tensor y)
      : window_(window), x_(x), y_(y), filters_(as_matrix(weight)) {}

  int places() const { return y_.height(); }  // of a sample
  int block() const { return (kPixels + y_.width() - 1) / y_.width(); }
  size_t shared_floats() const { return 0; }
  size_t own_floats(int places, bool /*has_dweight*/) const {
    return is_pointwise() ? 0
                          : lines_at(nullptr).size() + patches_at(nullptr, places).size() + kCopied;
  }
  void prepare(bool /*is_forward*/, float* /*shared*/, ThreadPool& /*pool*/) {}

  void forward(const Conv& op, Range places, float* packed, float* scratch) const {
    multiply({.a = {gather(places, scratch)},
              .b = transposed(filters_),
              .c = pixels_of(op.y, places),
              .bias = op.bias[0]},
             packed);
  }

  // The blocks of a part come in order. The first begins the sums, and finish() ends them.
  void backward(const ConvBackward& op, Range places, bool is_first, float* packed,
                float* scratch) const {
    const Tensor dy = pixels_of(op.dy, places);
    if (op.dweight) {
      multiply({.a = transposed(dy),
                .b = {gather(places, scratch)},
                .c = as_matrix(op.dweight),
                .keep = op.dweight.accumulate || !is_first,
                .is_cached = !is_pointwise() && filters_.size() <= kFewFilters},
               packed);
    }
    if (!op.dx) return;
    const Tensor dpatches =
        is_pointwise() ? pixels_of(op.dx, places) : patches_at(scratch, places.size());
    multiply({{dy}, {filters_}, dpatches}, packed);
    if (!is_pointwise()) scatter(dpatches, places, op.dx);
  }
  void finish(const Gradient& /*dweight*/, float* /*scratch*/) const {}

 private:
  static constexpr int kPixels = 512;          // of a block: enough to be worth packing the filters
  static constexpr int kFewFilters = 1 << 14;  // floats, which leave the cache to the patches
  static constexpr int kCopied = 8;            // floats at a time

  static Tensor as_matrix(Tensor filters) {
    const int cols = filters.area() * filters.cols();
    return matrix_at(filters.data, filters.count(), cols, cols);
  }
  static Tensor pixels_of(Tensor images, Range lines) {
    return rows_of(images, {lines.begin * images.width(), lines.end * images.width()});
  }

  // Then the patches are x itself.
  bool is_pointwise() const { return window_.size == 1 && window_.stride == 1 && window_.pad == 0; }
  Tensor patches_at(float* scratch, int lines) const {
    return padded_matrix_at(scratch, lines * y_.width(), filters_.cols());
  }
  Tensor lines_at(float* scratch) const {
    return padded_matrix_at(scratch, window_.size,
                            (x_.width() + 2 * window_.pad) * x_.cols() + kCopied);
  }

  // With channels last, a row of the window is a run of floats in a line of x, once that is padded.
  Tensor gather(Range places, float* scratch) const {
    if (is_pointwise()) return pixels_of(x_, places);
    const Tensor lines = lines_at(scratch);
    const Tensor patches = patches_at(scratch + lines.size(), places.size());
    const int run = window_.size * x_.cols();
    const int step = window_.stride * x_.cols();
    const int floats = x_.width() * x_.cols();
    std::fill_n(lines[0], lines.size(), 0.0F);
    for (int place = places.begin, width = y_.width(); place < places.end; ++place) {
      for (int i = 0, r = window_.start(place % y_.height()); i < window_.size; ++i, ++r) {
        float* line = lines[i] + window_.pad * x_.cols();
        if (r < 0 || r >= x_.height()) {
          std::fill_n(line, floats, 0.0F);
        } else {
          std::copy_n(x_.pixel(place / y_.height(), r, 0), floats, line);
        }
      }
      // What a copy writes past its run, the next run overwrites.
      float* patch = patches[(place - places.begin) * width];
      for (int col = 0, size = window_.size; col < width; ++col, patch += patches.stride) {
        for (int i = 0; i < size; ++i) {
          for (int c = 0; c < run; c += kCopied)
            std::memcpy(patch + i * run + c, lines[i] + col * step + c, kCopied * sizeof(float));
        }
      }
    }
    return patches;
  }

  void scatter(const Tensor dpatches, Range places, const Tensor dx) const {
    for (int r = 0; r < dpatches.count(); ++r) {
      const Pixel pixel(y_, places.begin * y_.width() + r);
      if (pixel.row == 0 && pixel.col == 0)
        std::fill_n(dx.pixel(pixel.n, 0, 0), dx.slice(pixel.n, 1).size(), 0.0F);
      pixel.for_each_tap(window_, dx, [&](int to, int tap) HWY_ATTR {
#pragma omp simd
        for (int c = 0; c < dx.cols(); ++c) dx[to][c] += dpatches[r][tap * dx.cols() + c];
      });
    }
  }

  Window window_;
  Tensor x_, y_;
  Tensor filters_;  // (out, size * size * in)
};

}  // namespace ddp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

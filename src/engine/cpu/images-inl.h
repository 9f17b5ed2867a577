// Gathering, batch norm and pooling. All are bound by memory, so each makes few passes.
// The lanes run along the channels.

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

// A float sums this many pixels accurately enough. Those sums are then added up as doubles.
constexpr int kChunk = 128;

// Adds x - x[0] and its square, over the pixels [begin, end), to sums (2, channels).
inline void sum_moments(Tensor x, ptrdiff_t begin, ptrdiff_t end, float* sums) {
  for (ptrdiff_t r = begin; r < end; ++r) {
    for (int c = 0; c < x.cols(); c += kLanes) {
      const Vec offset = hn::Sub(load(x[r] + c), load(x[0] + c));
      add_to(sums + c, offset);
      add_to(sums + x.cols() + c, hn::Mul(offset, offset));
    }
  }
}

// A convolution's bias gradient.
inline void sum_pixels(const Tensor dy, const Gradient& dbias) {
  std::vector<float> chunk(dy.cols());
  std::vector<double> totals(dy.cols());
  for (ptrdiff_t first = 0; first < dy.rows(); first += kChunk) {
    const ptrdiff_t end = std::min(first + kChunk, dy.rows());
    int c = 0;
    for (; c + kLanes <= dy.cols(); c += kLanes) {
      Vec sum = splat(0);
      for (ptrdiff_t r = first; r < end; ++r) sum = hn::Add(sum, hn::LoadU(kFloats, dy[r] + c));
      hn::StoreU(sum, kFloats, &chunk[c]);
    }
    for (int k = 0; k < c; ++k) totals[k] += chunk[k];
    for (; c < dy.cols(); ++c) {
      for (ptrdiff_t r = first; r < end; ++r) totals[c] += dy[r][c];
    }
  }
  for (int c = 0; c < dy.cols(); ++c) dbias.put(0, c, totals[c]);
}

HWY_INLINE Vec normalised(const NormalisedChannels& op, ptrdiff_t r, int c) {
  return hn::Mul(hn::Sub(load(op.x[r] + c), load(op.statistics[BatchNorm::kMean] + c)),
                 load(op.statistics[BatchNorm::kScale] + c));
}

HWY_INLINE Vec affine(const NormalisedChannels& op, Vec normal, int c) {
  return hn::MulAdd(normal, load(op.weight[0] + c), load(op.bias[0] + c));
}

inline void apply_norm(BatchNorm op, ptrdiff_t begin, ptrdiff_t end) {
  const Vec floor = splat(op.relu ? 0 : -INFINITY);
  for (ptrdiff_t r = begin; r < end; ++r) {
    for (int c = 0; c < op.x.cols(); c += kLanes) {
      const Vec z = affine(op, normalised(op, r, c), c);
      store(at_least(floor, op.shortcut ? hn::Add(z, load(op.shortcut[r] + c)) : z), op.y[r] + c);
    }
  }
}

HWY_INLINE Vec dz(const BatchNormBackward& op, Vec normal, ptrdiff_t r, int c) {
  const Vec dy = load(op.dy[r] + c);
  return op.relu ? hn::IfThenElseZero(hn::Gt(affine(op, normal, c), splat(0)), dy) : dy;
}

inline void sum_norm_gradients(BatchNormBackward op, ptrdiff_t begin, ptrdiff_t end, float* sums) {
  for (ptrdiff_t r = begin; r < end; ++r) {
    for (int c = 0; c < op.x.cols(); c += kLanes) {
      const Vec normal = normalised(op, r, c);
      Vec gradient = dz(op, normal, r, c);
      if (op.relu_y) {
        gradient = hn::IfThenElseZero(hn::Gt(load(op.relu_y[r] + c), splat(0)), gradient);
        store(gradient, op.dy[r] + c);
      }
      add_to(sums + c, gradient);
      add_to(sums + op.x.cols() + c, hn::Mul(gradient, normal));
    }
  }
}

inline void apply_norm_gradients(BatchNormBackward op, ptrdiff_t begin, ptrdiff_t end) {
  for (ptrdiff_t r = begin; r < end; ++r) {
    for (int c = 0; c < op.x.cols(); c += kLanes) {
      const Vec normal = normalised(op, r, c);
      const Vec level = load(op.statistics[BatchNorm::kMeanDy] + c);
      const Vec rest = hn::NegMulAdd(load(op.statistics[BatchNorm::kMeanDyX] + c), normal,
                                     hn::Sub(dz(op, normal, r, c), level));
      const Vec gain = hn::Mul(load(op.weight[0] + c), load(op.statistics[BatchNorm::kScale] + c));
      store(hn::Mul(gain, rest), op.dx[r] + c);
    }
  }
}

inline void gather_image(const Gather& op, int n) {
  const MicroBatch batch = op.samples();
  const auto [channels, height, width] = op.image;
  const bool flipped = op.is_flipped(batch, n);
  for (int line = 0; line < channels * height; ++line) {
    const auto [scale, shift] = batch.samples.affine[line / height];
    const uint8_t* __restrict from = batch.input(n) + line * width;
    float* __restrict to =
        op.x.rank == 2 ? op.x[n] + line * width : op.x.pixel(n, line % height, 0) + line / height;
    const int step = op.x.rank == 2 ? 1 : channels;
    for (int i = 0; i < width; ++i)
      to[i * step] = from[flipped ? width - 1 - i : i] * scale + shift;
  }
  op.labels.as<int32_t>()[n] = batch.label(n);
}

// The pixels under the window at (row, col), which are null in the padding. Size is the window's.
template <int Size>
struct Taps {
  HWY_INLINE Taps(Window window, Tensor x, int n, int row, int col) {
    const int top = window.start(row);
    const int left = window.start(col);
    const ptrdiff_t corner = (ptrdiff_t{n} * x.height() + top) * x.width() + left;
    DDP_UNROLL for (int tap = 0; tap < Size * Size; ++tap) {
      const int r = tap / Size;
      const int c = tap % Size;
      const bool is_inside =
          top + r >= 0 && top + r < x.height() && left + c >= 0 && left + c < x.width();
      pixels[tap] = is_inside ? x[corner + r * x.width() + c] : nullptr;
    }
  }

  template <class Visit>
  HWY_INLINE void for_each(const Visit& visit) const {
    DDP_UNROLL for (int tap = 0; tap < Size * Size; ++tap) {
      if (pixels[tap] != nullptr) visit(pixels[tap], splat(tap));
    }
  }

  float* pixels[Size * Size];
};

template <int Size>
void pool_image(MaxPool op, int n) {
  for (int row = 0; row < op.y.height(); ++row) {
    for (int col = 0; col < op.y.width(); ++col) {
      const Taps<Size> taps(op.window, op.x, n, row, col);
      for (int c = 0; c < op.x.cols(); c += kLanes) {
        Vec largest = splat(op.relu ? 0 : -INFINITY);
        Vec winner = splat(-1);
        taps.for_each([&](const float* pixel, Vec tap) HWY_ATTR {
          const Vec value = load(pixel + c);
          const auto wins = hn::Or(hn::Gt(value, largest), hn::IsNaN(value));
          largest = hn::IfThenElse(wins, value, largest);
          winner = hn::IfThenElse(wins, tap, winner);
        });
        store(largest, op.y.pixel(n, row, col) + c);
        store(winner, op.taps.pixel(n, row, col) + c);
      }
    }
  }
}

template <int Size>
void pool_image(MaxPoolBackward op, int n) {
  // Windows that tile the image write each of its pixels once.
  const bool tiles =
      op.window.stride == Size && op.window.pad == 0 && op.dx.area() == op.dy.area() * Size * Size;
  if (!tiles) std::fill_n(op.dx.pixel(n, 0, 0), op.dx.slice(n, 1).size(), 0.0F);
  for (int row = 0; row < op.dy.height(); ++row) {
    for (int col = 0; col < op.dy.width(); ++col) {
      const Taps<Size> taps(op.window, op.dx, n, row, col);
      for (int c = 0; c < op.dx.cols(); c += kLanes) {
        const Vec value = load(op.dy.pixel(n, row, col) + c);
        const Vec winner = load(op.taps.pixel(n, row, col) + c);
        taps.for_each([&](float* pixel, Vec tap) HWY_ATTR {
          const Vec won = hn::IfThenElseZero(hn::Eq(winner, tap), value);
          if (tiles) {
            store(won, pixel + c);
          } else {
            add_to(pixel + c, won);
          }
        });
      }
    }
  }
}

}  // namespace ddp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

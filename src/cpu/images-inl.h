// The fast operations on images. All but the convolutions wait for memory, so each makes as few
// passes as it can. The lanes run along the channels.

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

// A float sums so many pixels without harm. Their sums are then added up as doubles.
constexpr int kChunk = 128;

// sums (2, channels): of x - origin and of its square, over the pixels [begin, end).
inline void sum_moments(Images x, ptrdiff_t begin, ptrdiff_t end, float* sums) {
  for (ptrdiff_t i = begin; i < end; ++i) {
    for (int c = 0; c < x.channels; c += kLanes) {
      const Vec offset = hn::Sub(load(x.pixel(i) + c), load(x.data + c));
      add_to(sums + c, offset);
      add_to(sums + x.channels + c, hn::Mul(offset, offset));
    }
  }
}

inline void apply_norm(NormParams layer, Images x, const float* shortcut, Images y, ptrdiff_t begin,
                       ptrdiff_t end) {
  const Vec floor = splat(layer.relu ? 0 : -INFINITY);
  for (ptrdiff_t i = begin * x.channels; i < end * x.channels;) {
    for (int c = 0; c < x.channels; c += kLanes, i += kLanes) {
      Vec z =
          hn::MulAdd(hn::Sub(load(x.data + i), load(layer.mean + c)),
                     hn::Mul(load(layer.scale + c), load(layer.weight + c)), load(layer.bias + c));
      if (shortcut != nullptr) z = hn::Add(z, load(shortcut + i));
      store(hn::IfThenElse(hn::Lt(z, floor), floor, z), y.data + i);  // Max would hide a NaN
    }
  }
}

// Takes dy through the ReLU. sums (2, channels): of dy, and of dy (x - mean).
inline void sum_norm_gradients(NormParams layer, Images x, Images y, Images dy, ptrdiff_t begin,
                               ptrdiff_t end, float* sums) {
  for (ptrdiff_t i = begin * x.channels; i < end * x.channels;) {
    for (int c = 0; c < x.channels; c += kLanes, i += kLanes) {
      Vec gradient = load(dy.data + i);
      if (layer.relu) {
        gradient = hn::IfThenElseZero(hn::Gt(load(y.data + i), splat(0)), gradient);
        store(gradient, dy.data + i);
      }
      add_to(sums + c, gradient);
      add_to(sums + x.channels + c,
             hn::Mul(gradient, hn::Sub(load(x.data + i), load(layer.mean + c))));
    }
  }
}

// x becomes dx.
inline void apply_norm_gradients(NormParams layer, Images x, Images dy, const float* means,
                                 ptrdiff_t begin, ptrdiff_t end) {
  for (ptrdiff_t i = begin * x.channels; i < end * x.channels;) {
    for (int c = 0; c < x.channels; c += kLanes, i += kLanes) {
      const Vec rest = hn::NegMulAdd(load(means + x.channels + c),
                                     hn::Sub(load(x.data + i), load(layer.mean + c)),
                                     hn::Sub(load(dy.data + i), load(means + c)));
      store(hn::Mul(hn::Mul(load(layer.weight + c), load(layer.scale + c)), rest), x.data + i);
    }
  }
}

// Calls visit(pixel of x, tap) over the window at (row, col). Size is the window's.
template <int Size, class Visit>
HWY_INLINE void visit_window(Window window, Images x, int n, int row, int col, const Visit& visit) {
  DDP_UNROLL for (int tap = 0; tap < Size * Size; ++tap) {
    const int r = window.start(row) + tap / Size;
    const int c = window.start(col) + tap % Size;
    if (r >= 0 && r < x.height && c >= 0 && c < x.width) visit(x.at(n, r, c), splat(tap));
  }
}

template <int Size>
void pool_image(Window window, Images x, Images y, Images taps, int n) {
  for (int row = 0; row < y.height; ++row) {
    for (int col = 0; col < y.width; ++col) {
      for (int c = 0; c < x.channels; c += kLanes) {
        Vec largest = splat(0);
        Vec winner = splat(-1);
        visit_window<Size>(window, x, n, row, col, [&](const float* pixel, Vec tap) HWY_ATTR {
          const Vec value = load(pixel + c);
          const auto wins = hn::Or(hn::Gt(value, largest), hn::IsNaN(value));
          largest = hn::IfThenElse(wins, value, largest);
          winner = hn::IfThenElse(wins, tap, winner);
        });
        store(largest, y.at(n, row, col) + c);
        store(winner, taps.at(n, row, col) + c);
      }
    }
  }
}

template <int Size>
void unpool_image(Window window, Images dy, const float* taps, Images dx, int n) {
  // Windows that tile the image write each of its pixels once.
  const bool tiles =
      window.stride == Size && window.pad == 0 && dx.area() == dy.area() * Size * Size;
  if (!tiles) std::fill_n(dx.at(n, 0, 0), dx.features(), 0.0F);
  for (int row = 0; row < dy.height; ++row) {
    for (int col = 0; col < dy.width; ++col) {
      for (int c = 0; c < dx.channels; c += kLanes) {
        const float* gradient = dy.at(n, row, col) + c;
        const Vec value = load(gradient);
        const Vec winner = load(taps + (gradient - dy.data));
        visit_window<Size>(window, dx, n, row, col, [&](float* pixel, Vec tap) HWY_ATTR {
          const Vec share = hn::IfThenElseZero(hn::Eq(winner, tap), value);
          tiles ? store(share, pixel + c) : add_to(pixel + c, share);
        });
      }
    }
  }
}

inline void add_floats(float* sum, const float* term, ptrdiff_t begin, ptrdiff_t end) {
  for (ptrdiff_t i = begin; i < end; i += kLanes) add_to(sum + i, load(term + i));
}

class FastImageOps final : public PlainImageOps {
 public:
  FastImageOps(Backend& backend, ThreadPool& team, OneDnn& onednn)
      : backend_(backend), pool_(team), onednn_(onednn) {}

  void gather(const Batch& batch, Augment augment, Images x, int32_t* labels) override {
    share_images(x, [&](int first, int count) {
      const Batch part{batch.samples, batch.state, batch.first + first * batch.stride, batch.stride,
                       count};
      PlainImageOps::gather(part, augment, x.slice(first, count), labels + first);
    });
  }

  void conv_forward(const ConvParams& layer, Images x, Images y) override {
    if (x.count == 0) return;
    if (!is_small(layer, y)) return onednn_.conv_forward(layer, x, y);
    small_conv_forward(layer, x, y, std::bind_front(&OneDnn::multiply, &onednn_));
  }

  void conv_backward(const ConvParams& layer, Images x, Images dy, Images dx,
                     bool accumulate) override {
    if (x.count == 0) return PlainImageOps::conv_backward(layer, x, dy, dx, accumulate);
    if (!is_small(layer, dy)) return onednn_.conv_backward(layer, x, dy, dx, accumulate);
    if (dx.data != nullptr) std::fill_n(dx.data, dx.size(), 0.0F);
    if (!accumulate) std::fill_n(layer.dweight, layer.weight_count(x, dy), 0.0F);
    small_conv_backward(layer, x, dy, dx, std::bind_front(&OneDnn::multiply, &onednn_));
  }

  void norm_forward(const NormParams& layer, Images x, const float* shortcut, Images y,
                    bool training) override {
    if (x.count == 0) return;
    if (training) {
      sum_by_chunks(x,
                    [&](auto begin, auto end, float* sums) { sum_moments(x, begin, end, sums); });
    }
    for (int c = 0; c < x.channels; ++c) {
      training ? layer.use_batch_statistics(c, x.data[c], totals_[c], totals_[x.channels + c],
                                            x.pixels())
               : layer.use_running_statistics(c);
    }
    pool_.parallel_for(work(x), x.pixels(), [&](ptrdiff_t begin, ptrdiff_t end) {
      apply_norm(layer, x, shortcut, y, begin, end);
    });
  }

  void norm_backward(const NormParams& layer, Images x, Images y, Images dy,
                     bool accumulate) override {
    if (x.count == 0) return PlainImageOps::norm_backward(layer, x, y, dy, accumulate);
    float* means = sum_by_chunks(x, [&](auto begin, auto end, float* sums) {
      sum_norm_gradients(layer, x, y, dy, begin, end, sums);
    });
    for (int c = 0; c < x.channels; ++c) {
      layer.use_gradient_sums(c, totals_[c], totals_[x.channels + c], x, accumulate, means);
    }
    pool_.parallel_for(work(x), x.pixels(), [&](ptrdiff_t begin, ptrdiff_t end) {
      apply_norm_gradients(layer, x, dy, means, begin, end);
    });
  }

  void pool_forward(Window window, Images x, Images y, float* taps) override {
    const auto pool = window.size == 2 ? pool_image<2> : pool_image<3>;
    share_images(x, [&](int first, int count) {
      for (int n = first; n < first + count; ++n) pool(window, x, y, y.in(taps), n);
    });
  }

  void pool_backward(Window window, Images dy, const float* taps, Images dx) override {
    const auto unpool = window.size == 2 ? unpool_image<2> : unpool_image<3>;
    share_images(dx, [&](int first, int count) {
      for (int n = first; n < first + count; ++n) unpool(window, dy, taps, dx, n);
    });
  }

  void flatten_forward(Images x, Matrix y) override {
    share_images(x, [&](int first, int count) {
      PlainImageOps::flatten_forward(x.slice(first, count), y.slice(first, count));
    });
  }

  void flatten_backward(Matrix dy, Images dx) override {
    share_images(dx, [&](int first, int count) {
      PlainImageOps::flatten_backward(dy.slice(first, count), dx.slice(first, count));
    });
  }

  void add(Images sum, const float* term) override {
    share_images(sum, [&](int first, int count) {
      add_floats(sum.data, term, first * sum.features(), (first + count) * sum.features());
    });
  }

 private:
  // oneDNN's kernels fill their registers along an image's row, and a short one starves them.
  static bool is_small(const ConvParams& layer, Images y) {
    return layer.bias == nullptr && y.area() <= 16;
  }

  // In multiply-adds that would take as long.
  static double work(Images x) { return 30.0 * static_cast<double>(x.size()); }

  template <class Body>
  void share_images(Images x, const Body& body) {
    pool_.parallel_for(work(x), x.count, [&](int begin, int end) { body(begin, end - begin); });
  }

  // sum(begin, end, sums) adds some pixels' values to sums (2, channels). Leaves those of all
  // pixels in totals_, and returns memory of the same size that is free again.
  template <class Sum>
  float* sum_by_chunks(Images x, const Sum& sum) {
    const ptrdiff_t chunks = (x.pixels() + kChunk - 1) / kChunk;
    const ptrdiff_t width = 2 * x.channels;
    if (chunks * width > capacity_) {
      sums_ = backend_.make<float>(chunks * width);
      capacity_ = chunks * width;
    }
    float* sums = sums_.get();
    pool_.parallel_for(work(x), chunks, [&](ptrdiff_t begin, ptrdiff_t end) {
      std::fill(sums + begin * width, sums + end * width, 0.0F);
      for (ptrdiff_t i = begin; i < end; ++i) {
        sum(i * kChunk, std::min((i + 1) * kChunk, x.pixels()), sums + i * width);
      }
    });
    totals_.assign(width, 0);
    for (ptrdiff_t i = 0; i < chunks; ++i) {
      for (ptrdiff_t c = 0; c < width; ++c) totals_[c] += sums[i * width + c];
    }
    return sums;
  }

  Backend& backend_;
  ThreadPool& pool_;
  OneDnn& onednn_;
  std::shared_ptr<float> sums_;
  ptrdiff_t capacity_ = 0;
  std::vector<double> totals_;
};

}  // namespace ddp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

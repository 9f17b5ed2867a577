// Matrix products. Weights stay in PyTorch's (out, in) layout and the lanes run along `in`: so
// forward is dot products of rows, backward is weighted sums of rows, and nothing is transposed.

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

// y[r][c] = x[r] . weight[c] + bias[c], for one tile.
template <int Rows, int Cols, class T>
HWY_NOINLINE void dot_tile(const T* const* x,  // Rows rows of floats, or of pixels
                           Matrix weight,      // (Cols, in)
                           float scale, const float* bias, bool relu, float* y,
                           ptrdiff_t y_stride) {
  constexpr int kSums = (Rows * Cols + 3) / 4 * 4;
  Vec sums[kSums];
  DDP_UNROLL for (Vec& sum : sums) sum = splat(0);
  const ptrdiff_t stride = weight.stride();
  for (ptrdiff_t i = 0; i < weight.cols; i += kLanes) {
    Vec inputs[Rows];
    DDP_UNROLL for (int r = 0; r < Rows; ++r) inputs[r] = load(x[r] + i);
    DDP_UNROLL for (int c = 0; c < Cols; ++c) {
      const Vec w = load(weight.data + c * stride + i);
      DDP_UNROLL for (int r = 0; r < Rows; ++r) {
        sums[r * Cols + c] = hn::MulAdd(inputs[r], w, sums[r * Cols + c]);
      }
    }
  }
  float dots[kSums];
  DDP_UNROLL for (int i = 0; i < kSums; i += 4) sum_of_four(sums + i, dots + i);
  // std::max keeps a NaN in its first argument, so a run that diverges shows it in the loss.
  const float floor = relu ? 0 : -INFINITY;
  for (int r = 0; r < Rows; ++r) {
    for (int c = 0; c < Cols; ++c) {
      y[r * y_stride + c] = std::max(scale * dots[r * Cols + c] + bias[c], floor);
    }
  }
}

// Columns [begin, end) of y = scale * x weight^T + bias. A tile of weights stays in the L1 cache
// while a block of samples streams past it.
template <int Rows, int Cols, class RowOf>
void dot_rows(const RowOf& row_of_x, Matrix weight, float scale, const float* bias, bool relu,
              Matrix y, int begin, int end) {
  for (int first = 0; first < y.rows; first += kBlock) {
    const int rows = std::min(kBlock, y.rows - first);
    decltype(row_of_x(0)) x[kBlock];
    for (int r = 0; r < rows; ++r) x[r] = row_of_x(first + r);
    for_each_tile<Cols>(begin, end, [&]<int C>(int c) HWY_ATTR {
      for_each_tile<Rows>(0, rows, [&]<int R>(int r) HWY_ATTR {
        dot_tile<R, C>(x + r, weight.slice(c, C), scale, bias + c, relu, y[first + r] + c,
                       y.stride());
      });
    });
  }
}

// A matrix, or its transpose, read one number at a time.
struct Factors {
  const float* data;
  ptrdiff_t row_step;
  ptrdiff_t col_step;
};

// The rows that add up to one output row: where each starts in its block, and its factor.
struct Terms {
  int count;
  struct {
    uint32_t offset;
    float factor;
  } term[kBlock];
};

// Lists the factors that are not zero. Behind a ReLU about half are, and skipping them is exact.
static HWY_NOINLINE void list_terms(const float* factors, ptrdiff_t step, Matrix block,
                                    Terms& terms) {
  const auto stride = static_cast<uint32_t>(block.stride());
  int count = 0;
  for (int j = 0; j < block.rows; ++j) {
    const float factor = factors[j * step];
    terms.term[count] = {j * stride, factor};
    count += std::bit_cast<uint32_t>(factor) << 1 != 0 ? 1 : 0;
  }
  terms.count = count;
}

// out = (keep ? out : 0) + scale * the terms' sum, over Width vectors. Inlined, GCC would give
// each vector an address register of its own.
template <int Width>
HWY_NOINLINE void sum_tile(const Terms& terms, const float* block, bool keep, float scale,
                           float* out) {
  Vec sums[Width];
  DDP_UNROLL for (Vec& sum : sums) sum = splat(0);
  DDP_UNROLL for (int i = 0; i < Width * kLanes; i += 16) __builtin_prefetch(out + i, 1);
  for (int t = 0; t < terms.count; ++t) {
    const Vec factor = splat(terms.term[t].factor);
    const float* row = block + terms.term[t].offset;
    DDP_UNROLL for (int v = 0; v < Width; ++v) {
      sums[v] = hn::MulAdd(factor, load(row + v * kLanes), sums[v]);
    }
  }
  DDP_UNROLL for (int v = 0; v < Width; ++v, out += kLanes) {
    store(hn::MulAdd(splat(scale), sums[v], keep ? load(out) : splat(0)), out);
  }
}

// Rows [begin, end) of out = (keep ? out : 0) + scale * factors source. A strip of a block of
// `source` stays in the L1 cache while every output row picks its terms from it.
inline void sum_rows(Factors factors,  // (out.rows, source.rows)
                     Matrix source, bool keep, float scale, Matrix out, int begin, int end) {
  constexpr int kWidth = kLanes == 16 ? 8 : 12;
  Terms terms[kBlock];
  for (int first = begin; first < end; first += kBlock) {
    const int rows = std::min(kBlock, end - first);
    // An empty source still gets one pass, which writes the zeros.
    for (int j = 0; j == 0 || j < source.rows; j += kBlock) {
      const Matrix block = source.slice(j, std::min(kBlock, source.rows - j));
      for (int i = 0; i < rows; ++i) {
        list_terms(factors.data + (first + i) * factors.row_step + j * factors.col_step,
                   factors.col_step, block, terms[i]);
      }
      for_each_tile<kWidth>(0, vectors_in(out.cols), [&]<int Width>(int v) HWY_ATTR {
        for (int i = 0; i < rows; ++i) {
          sum_tile<Width>(terms[i], block.data + v * kLanes, keep || j > 0, scale,
                          out[first + i] + v * kLanes);
        }
      });
    }
  }
}

}  // namespace ddp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

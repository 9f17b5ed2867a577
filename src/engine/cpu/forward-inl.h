// A linear layer's forward. Weights stay in PyTorch's (out, in) layout and the lanes run along
// `in`, so it is dot products of rows, and nothing is transposed or packed.

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

// y[r][c] = x[r] . weight[c] + bias[c], for one tile.
template <int Rows, int Cols, class T>
HWY_NOINLINE void dot_tile(const T* const* x,    // Rows rows of floats, or of pixels
                           const float* weight,  // (Cols, in)
                           ptrdiff_t in, ptrdiff_t stride,
                           const float* ahead,  // a row of the next tile, to fetch meanwhile
                           float scale, const float* bias, bool relu, float* y,
                           ptrdiff_t y_stride) {
  // Whole quads, so that a column is summed in the same order wherever its tile begins.
  constexpr int kCols = (Cols + kQuad - 1) / kQuad * kQuad;
  Vec sums[Rows][kCols];
  DDP_UNROLL for (auto& row : sums) { DDP_UNROLL for (Vec& sum : row) sum = splat(0); }
  for (ptrdiff_t i = 0; i < in; i += kLanes) {
    if constexpr (std::is_same_v<T, float>) __builtin_prefetch(ahead + i, 0, /*into L2*/ 2);
    Vec inputs[Rows];
    DDP_UNROLL for (int r = 0; r < Rows; ++r) inputs[r] = load(x[r] + i);
    DDP_UNROLL for (int c = 0; c < Cols; ++c) {
      const Vec w = load_once(weight + c * stride + i);
      DDP_UNROLL for (int r = 0; r < Rows; ++r) sums[r][c] = hn::MulAdd(inputs[r], w, sums[r][c]);
    }
  }
  // Max would hide a NaN, and a run that diverges must show it in the loss.
  const auto floor = hn::Set(kQuads, relu ? 0 : -INFINITY);
  DDP_UNROLL for (int c = 0; c < Cols; c += kQuad) {
    const int columns = std::min(kQuad, Cols - c);
    float part[kQuad]{};
    std::copy_n(bias + c, columns, part);
    const auto biases = hn::LoadU(kQuads, part);
    DDP_UNROLL for (int r = 0; r < Rows; ++r) {
      const auto z = hn::MulAdd(hn::Set(kQuads, scale), sums_of(sums[r] + c), biases);
      hn::StoreU(hn::IfThenElse(hn::Lt(z, floor), floor, z), kQuads, part);
      std::copy_n(part, columns, y + r * y_stride + c);
    }
  }
}

// Columns [begin, end) of y = scale * x weight^T + bias. A tile of weights stays in the L1 cache
// while a block of samples streams past it.
template <int Rows, int Cols, class RowOf>
void dot_rows(const RowOf& row_of_x, Tensor weight, float scale, const float* bias, bool relu,
              Tensor y, int begin, int end) {
  const auto last = static_cast<int>(weight.rows() - 1);
  for (int first = 0; first < y.rows(); first += kBlock) {
    const int rows = std::min<ptrdiff_t>(kBlock, y.rows() - first);
    decltype(row_of_x(0)) x[kBlock];
    for (int r = 0; r < rows; ++r) x[r] = row_of_x(first + r);
    for_each_tile<Cols>(begin, end, [&]<int C>(int c) HWY_ATTR {
      for_each_tile<Rows>(0, rows, [&]<int R>(int r) HWY_ATTR {
        const float* ahead = weight[std::min(c + C + std::min(r / R, C - 1), last)];
        dot_tile<R, C>(x + r, weight[c], weight.cols(), weight.stride, ahead, scale, bias + c, relu,
                       y[first + r] + c, y.stride);
      });
    });
  }
}

}  // namespace ddp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

// The linear model straight from the data set's bytes. With so few outputs, writing a batch out as
// floats would cost as much as a product. Normalisation, x = scale * pixel + shift, is folded in:
//   logits  = scale * pixels weight^T + shift * (the sum of each weight row) + bias
//   dweight = scale * dlogits^T pixels + shift * dbias

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

constexpr int kMaxClasses = 16;
constexpr int kClassTile = kRegisters == 32 ? 10 : 5;

// The logits of the batch's rows [begin, end).
inline void classifier_forward(const Batch& batch, const LinearParams& layer, Matrix logits,
                               int begin, int end) {
  const Samples& samples = batch.samples;
  float bias[kMaxClasses];
  for_each_tile<kClassTile>(0, logits.cols, [&]<int Classes>(int first) HWY_ATTR {
    Vec sums[Classes];
    for (Vec& sum : sums) sum = splat(0);
    const Matrix weight = layer.weight.slice(first, Classes);
    for (int i = 0; i < samples.features; i += kLanes) {
      DDP_UNROLL for (int c = 0; c < Classes; ++c) sums[c] = hn::Add(sums[c], load(weight[c] + i));
    }
    for (int c = 0; c < Classes; ++c) {
      bias[first + c] = samples.shift * sum_of(sums[c]) + layer.bias[0][first + c];
    }
  });
  const auto pixels = [&](int r) { return pixels_at(samples, position_of(batch, begin + r)); };
  dot_rows<2, kClassTile>(pixels, layer.weight, samples.scale, bias, /*relu=*/false,
                          logits.slice(begin, end - begin), 0, logits.cols);
}

// One block of samples on its way into the weight gradient.
struct PixelBlock {
  const uint8_t* pixels[kBlock];
  const uint8_t* upcoming[kBlock];  // the next step's samples, to prefetch
  Matrix dlogits;                   // (rows, classes)
  float shift[kMaxClasses];         // added to each row of the gradient
  float scale;
  bool keep;
};

template <int Classes, int Width>
HWY_NOINLINE void pixel_tile(const PixelBlock& block, int first_class, ptrdiff_t col, Matrix out) {
  Vec sums[Classes][Width];
  DDP_UNROLL for (auto& row : sums) std::fill_n(row, Width, splat(0));
  const float* dlogits = block.dlogits.data + first_class;
  for (int r = 0; r < block.dlogits.rows; ++r, dlogits += row_stride(kMaxClasses)) {
    Vec inputs[Width];
    DDP_UNROLL for (int v = 0; v < Width; ++v) inputs[v] = load(block.pixels[r] + col + v * kLanes);
    DDP_UNROLL for (int c = 0; c < Classes; ++c) {
      const Vec factor = splat(dlogits[c]);
      DDP_UNROLL for (int v = 0; v < Width; ++v) {
        sums[c][v] = hn::MulAdd(factor, inputs[v], sums[c][v]);
      }
    }
  }
  DDP_UNROLL for (int c = 0; c < Classes; ++c) {
    DDP_UNROLL for (int v = 0; v < Width; ++v) {
      float* to = out[first_class + c] + col + v * kLanes;
      const Vec change =
          hn::MulAdd(splat(block.scale), sums[c][v], splat(block.shift[first_class + c]));
      store(block.keep ? hn::Add(load(to), change) : change, to);
    }
  }
}

// Vectors [begin, end) of each row of the weight gradient.
inline void classifier_backward(const Batch& batch, Matrix dlogits, const GradientTarget& target,
                                int begin, int end) {
  const Samples& samples = batch.samples;
  for (int first = 0; first == 0 || first < batch.rows; first += kBlock) {
    PixelBlock block;
    const int rows = std::min(kBlock, batch.rows - first);
    block.dlogits = dlogits.slice(first, rows);
    block.scale = target.scale * samples.scale;
    block.keep = target.keep || first > 0;
    for (int c = 0; c < dlogits.cols; c += kLanes) {
      const Vec shift = hn::Mul(splat(target.scale * samples.shift), column_sums(block.dlogits, c));
      hn::StoreU(shift, kFloats, block.shift + c);
    }
    for (int r = 0; r < rows; ++r) {
      block.pixels[r] = pixels_at(samples, position_of(batch, first + r));
      const int64_t next = position_of(batch, first + r + batch.rows);
      block.upcoming[r] = pixels_at(samples, std::min<int64_t>(next, samples.count - 1));
    }

    // The next samples lie anywhere in memory. Asking for a few of their cache lines before each
    // tile hides the wait.
    int prefetched = 0;
    for_each_tile<2>(begin, end, [&]<int Width>(int v) HWY_ATTR {
      for_each_tile<kClassTile>(0, dlogits.cols, [&]<int Classes>(int c) HWY_ATTR {
        const int64_t done = int64_t{v - begin} * dlogits.cols + Width * (c + Classes);
        for (; int64_t{prefetched} * (end - begin) * dlogits.cols < rows * done; ++prefetched) {
          for (int i = 0; i < samples.features + 63; i += 64) {
            __builtin_prefetch(block.upcoming[prefetched] + std::min(i, samples.features - 1), 0,
                               2);
          }
        }
        pixel_tile<Classes, Width>(block, c, v * kLanes, target.weight);
      });
    });
  }
}

}  // namespace ddp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

// The linear model straight from the data set's bytes. With so few outputs, writing a batch out as
// floats would cost as much as a product. Normalisation, x = scale * pixel + shift, is folded in:
//   logits  = scale * pixels weight^T + shift * (the sum of each weight row) + bias
//   dweight = scale * dlogits^T pixels + shift * dbias
// The last class needs no products. Softmax ignores what all logits have in common, so they are
// taken relative to that class's; and for the same reason the classes' gradients sum to zero.

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

constexpr int kMaxClasses = 16;

// A tile is as large as the registers allow: classes, by samples or by vectors of pixels.
constexpr int kClassTile = kRegisters == 32 ? 9 : 5;
constexpr int kPixelTile = kRegisters == 32 ? 3 : 2;

// The other classes' weights and biases, less the last one's.
struct RelativeLayer {
  Tensor weight;  // (classes - 1, features)
  float bias[kMaxClasses];
};

inline RelativeLayer relative_to_last(const Linear& layer, float shift, float* scratch) {
  const int last = layer.y.cols() - 1;
  RelativeLayer relative{matrix_at(scratch, last, layer.weight.cols(), layer.weight.stride), {}};
  for_each_tile<kClassTile>(0, last, [&]<int Classes>(int first) HWY_ATTR {
    const Tensor from = layer.weight;
    const Tensor to = relative.weight;
    Vec sums[Classes];
    for (Vec& sum : sums) sum = splat(0);
    for (int i = 0; i < from.cols(); i += kLanes) {
      const Vec lasts = load(from[last] + i);
      DDP_UNROLL for (int c = 0; c < Classes; ++c) {
        const Vec difference = hn::Sub(load(from[first + c] + i), lasts);
        store(difference, to[first + c] + i);
        sums[c] = hn::Add(sums[c], difference);
      }
    }
    const float* bias = layer.bias[0];
    for (int c = 0; c < Classes; ++c) {
      relative.bias[first + c] = shift * sum_of(sums[c]) + (bias[first + c] - bias[last]);
    }
  });
  return relative;
}

inline void classifier_forward(const MicroBatch& batch, const RelativeLayer& layer, Tensor logits,
                               Range rows) {
  const auto pixels = [&](int r) { return batch.input(rows.begin + r); };
  const int last = layer.weight.count();
  for (int r = rows.begin; r < rows.end; ++r) logits[r][last] = 0;
  dot_rows<kPixelTile, kClassTile>(pixels, layer.weight, batch.samples.affine->scale, layer.bias,
                                   /*relu=*/false, rows_of(logits, rows), 0, last);
}

// One block of samples on its way into the weight gradient.
struct PixelBlock {
  const uint8_t* pixels[kBlock];
  const uint8_t* upcoming[kBlock];  // the next step's samples, which lie anywhere in memory
  Tensor dlogits;                   // (rows, classes)
  float shift[kMaxClasses];         // added to each row of the gradient
  float scale;
  bool keep;
};

template <int Classes, int Width>
HWY_NOINLINE void pixel_tile(const PixelBlock& block, int first_class, ptrdiff_t col,
                             const Tensor& dweight) {
  Vec sums[Classes][Width];
  DDP_UNROLL for (auto& row : sums) std::fill_n(row, Width, splat(0));
  const float* dlogits = block.dlogits[0] + first_class;
  for (int r = 0; r < block.dlogits.count(); ++r, dlogits += row_stride(kMaxClasses)) {
    __builtin_prefetch(block.upcoming[r] + col + (Width * kLanes - 1), 0, 2);
    Vec inputs[Width];
    DDP_UNROLL for (int v = 0; v < Width; ++v) inputs[v] = load(block.pixels[r] + col + v * kLanes);
    DDP_UNROLL for (int c = 0; c < Classes; ++c) {
      const Vec factor = splat(dlogits[c]);
      DDP_UNROLL for (int v = 0; v < Width; ++v) {
        sums[c][v] = hn::MulAdd(factor, inputs[v], sums[c][v]);
      }
    }
  }
  const bool keep = block.keep;
  const Tensor out = dweight;
  const Vec scale = splat(block.scale);
  DDP_UNROLL for (int v = 0; v < Width; ++v, col += kLanes) {
    Vec total = splat(0);
    DDP_UNROLL for (int c = 0; c < Classes; ++c) {
      float* to = out[first_class + c] + col;
      const Vec change = hn::MulAdd(scale, sums[c][v], splat(block.shift[first_class + c]));
      store(keep ? hn::Add(load(to), change) : change, to);
      total = hn::Add(total, change);
    }
    float* last = out[block.dlogits.cols() - 1] + col;
    store(hn::Sub(keep || first_class > 0 ? load(last) : splat(0), total), last);
  }
}

// Computes those vectors of each row of the weight gradient. The first range also does the bias's.
inline void classifier_backward(const MicroBatch& batch, const LinearBackward& layer,
                                Range vectors) {
  const Samples& samples = batch.samples;
  const Tensor& dlogits = layer.dy;
  for_each_block({0, batch.size}, [&](Range rows) HWY_ATTR {
    PixelBlock block;
    block.dlogits = rows_of(dlogits, rows);
    block.scale = layer.gradient_scale() * samples.affine->scale;
    block.keep = layer.dweight.accumulate || rows.begin > 0;
    for (int c = 0; c < dlogits.cols(); c += kLanes) {
      const Vec dbias = hn::Mul(splat(layer.gradient_scale()), column_sums(block.dlogits, c));
      hn::StoreU(hn::Mul(splat(samples.affine->shift), dbias), kFloats, block.shift + c);
      float* bias = layer.dbias[0] + c;
      if (vectors.begin == 0 && vectors.end > 0) {
        store(layer.dbias.accumulate || rows.begin > 0 ? hn::Add(load(bias), dbias) : dbias, bias);
      }
    }
    for (int r = 0; r < rows.size(); ++r) {
      block.pixels[r] = batch.input(rows.begin + r);
      const int64_t next = batch.position(rows.begin + r + batch.size);
      block.upcoming[r] = samples.input_at(std::min<int64_t>(next, samples.count - 1));
    }
    for_each_tile<kPixelTile>(vectors.begin, vectors.end, [&]<int Width>(int v) HWY_ATTR {
      for_each_tile<kClassTile>(0, dlogits.cols() - 1, [&]<int Classes>(int c) HWY_ATTR {
        pixel_tile<Classes, Width>(block, c, v * kLanes, layer.dweight);
      });
    });
    for (int r = 0; r < rows.size(); ++r) __builtin_prefetch(block.upcoming[r], 0, 2);
  });
}

}  // namespace ddp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

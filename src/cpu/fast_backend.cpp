#include "cpu/fast_backend.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "cpu/onednn.h"
#include "cpu/plain_backend.h"
#include "cpu/thread_pool.h"

// Highway compiles the rest of this file once for each instruction set that the kernels are tiled
// for, and once as portable code for all other processors.
#define HWY_DISABLED_TARGETS (~(HWY_AVX2 | HWY_AVX3 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/fast_backend.cpp"
#include <hwy/foreach_target.h>

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

// An array of vectors lives in registers only if every loop over it is unrolled.
#define DDP_UNROLL _Pragma("GCC unroll 32")

#include "cpu/simd-inl.h"

#include "cpu/backward-inl.h"
#include "cpu/elementwise-inl.h"
#include "cpu/forward-inl.h"
#include "cpu/images-inl.h"

#include "cpu/classifier-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

class FastBackend final : public PlainBackend {
 public:
  explicit FastBackend(int threads) : pool_(threads), onednn_(pool_) {}

  std::string details() const override {
    if (HWY_TARGET == HWY_AVX3) return "AVX-512";
    if (HWY_TARGET == HWY_AVX2) return "AVX2";
    return HWY_TARGET == HWY_NEON ? "NEON" : "portable";
  }

  ImageOps& image_ops() override { return images_; }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    copied_ = {};  // its address may come again
    return PlainBackend::allocate(bytes);
  }

  // Every thread will read all of x. While that fits in a cache, it is quicker for each to gather a
  // copy of its own than to fetch the others' rows from their cores.
  void gather(const Batch& batch, Matrix x, int32_t* labels) override {
    constexpr size_t kMostCopied = size_t{1} << 17;
    const double work = 32.0 * x.size();  // it is memory that a gather waits for
    const bool copies = pool_.parts(work) > 1 && x.size() <= kMostCopied;
    if (copies) scratch((pool_.parts(work) - 1) * x.size());
    copied_ = copies ? x : Matrix{};
    pool_.parallel_for_numbered(work, batch.rows, [&](int part, int begin, int end) {
      gather_rows(batch, copies ? Range{0, batch.rows} : Range{begin, end}, copy_of(x, part));
    });
    gather_labels(batch, labels);
  }

  // Here and in backward a thread takes the same rows of the weights, which stay in its cache.
  void linear_forward(const LinearParams& layer, Matrix x, Matrix y) override {
    if (work(layer, x.rows) >= kLargeGemm) {
      onednn_.multiply(columns_of(x), columns_of(layer.weight).t(), /*keep=*/false, columns_of(y));
      return add_bias(layer, y);
    }
    pool_.parallel_for_numbered(work(layer, x.rows), y.cols, [&](int part, int begin, int end) {
      const Matrix own = copy_of(x, part);
      dot_rows<3, kRegisters / 4>([&](int r) -> const float* { return own[r]; }, layer.weight,
                                  /*scale=*/1, layer.bias.data, layer.relu, y, begin, end);
    });
  }

  void linear_backward(const LinearParams& layer, Matrix x, Matrix y, Matrix dy, Matrix dx,
                       GradientSink sink) override {
    const GradientTarget target(layer, sink);
    const Range units{0, dy.cols};
    const Range vectors{0, vectors_in(x.cols)};
    if (dx.data == nullptr) {
      return pool_.parallel_for_numbered(
          work(layer, x.rows), units.end, [&](int part, int begin, int end) {
            const LinearBackward backward{layer, copy_of(x, part), y, dy, target};
            backward.weights({begin, end}, vectors);
            backward.biases({begin, end});
          });
    }
    // By columns, dx reads no weight that another thread may be updating.
    const LinearBackward backward{layer, x, y, dy, target};
    pool_.parallel_for(2 * work(layer, x.rows), vectors.end, [&](int begin, int end) {
      backward.inputs(dx, {begin, end});
      backward.weights(units, {begin, end});
      const auto unit_at = [&](int64_t v) { return static_cast<int>(v * units.end / vectors.end); };
      backward.biases({unit_at(begin), unit_at(end)});
    });
  }

  void loss_backward(Criterion criterion, Matrix logits, const int32_t* labels, float scale,
                     Matrix dlogits, float* loss) override {
    if (criterion.kind == Criterion::mse) {
      PlainBackend::loss_backward(criterion, logits, labels, scale, dlogits, loss);
    } else if (criterion.smoothing != 0) {
      *loss += smoothed_cross_entropy(criterion.smoothing, logits, labels, scale, dlogits);
    } else {
      *loss += softmax_cross_entropy(logits, labels, scale, dlogits);
    }
  }

  bool fused_classifier(Criterion criterion, const Batch& batch, const LinearParams& layer,
                        Matrix logits, int32_t* labels, float scale, GradientSink sink,
                        float* loss) override {
    // The data set's rows have no padding, so they must end where a vector does.
    const int features = batch.samples.features;
    if (features % kRowAlignment != 0 || logits.cols < 2 || logits.cols > kMaxClasses ||
        criterion.kind != Criterion::cross_entropy) {
      return false;
    }
    gather_labels(batch, labels);

    const RelativeLayer relative =
        relative_to_last(layer, batch.samples.shift, scratch(layer.weight.size()));
    pool_.parallel_for(work(layer, batch.rows), batch.rows, [&](int begin, int end) {
      classifier_forward(batch, relative, logits, {begin, end});
    });
    loss_backward(criterion, logits, labels, scale, logits, loss);
    const GradientTarget target(layer, sink);
    pool_.parallel_for(work(layer, batch.rows), features / kLanes, [&](int begin, int end) {
      classifier_backward(batch, logits, target, {begin, end});
    });
    return true;
  }

  void update(const UpdateRule& rule, const UpdateArrays& arrays, const StepState* state) override {
    const auto kernel = rule.kind == UpdateRule::sgd ? sgd_update : adam_update;
    constexpr double kWorkPerWeight = 10;  // it is memory that an update waits for
    pool_.parallel_for(kWorkPerWeight * arrays.size, arrays.size / kRowAlignment,
                       [&](size_t begin, size_t end) {
                         kernel(rule, arrays, *state, begin * kRowAlignment, end * kRowAlignment);
                       });
  }

 private:
  static double work(const LinearParams& layer, int rows) {
    return static_cast<double>(layer.weight.size()) * rows;
  }

  // That part's own copy of x, if gather made one.
  Matrix copy_of(Matrix x, int part) const {
    if (part > 0 && x.data == copied_.data) x.data = scratch_.get() + (part - 1) * copied_.size();
    return x;
  }

  float* scratch(size_t floats) {
    copied_ = {};
    if (floats > scratch_floats_) scratch_ = make<float>(scratch_floats_ = floats);
    return scratch_.get();
  }

  std::shared_ptr<float> scratch_;
  size_t scratch_floats_ = 0;
  Matrix copied_;  // the x of which the scratch holds copies
  ThreadPool pool_;
  OneDnn onednn_;
  FastImageOps images_{*this, pool_, onednn_};
};

std::unique_ptr<Backend> make_backend(int threads) {
  return std::make_unique<FastBackend>(threads);
}

}  // namespace ddp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp {

HWY_EXPORT(make_backend);
HWY_EXPORT(average_rows);

std::unique_ptr<Backend> make_fast_backend(int threads) {
  return HWY_DYNAMIC_DISPATCH(make_backend)(threads);
}

void average_rows(Matrix m, int begin, int end) {
  HWY_DYNAMIC_DISPATCH(average_rows)(m, begin, end);
}

int useful_threads(double multiply_adds) {
  return static_cast<int>(std::clamp(multiply_adds / (2 * kParallelWork), 1.0, 1024.0));
}

// A part's activations are still in the cache when backward wants them. With larger weights it is
// they that have to be fetched, and once is best.
int cached_rows(int rows, double multiply_adds, int threads) {
  const int part = 128 * threads;
  return rows > 2 * part && multiply_adds < (1 << 20) ? part : rows;
}

}  // namespace ddp
#endif

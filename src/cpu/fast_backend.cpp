#include "cpu/fast_backend.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "cpu/onednn.h"
#include "cpu/plain_backend.h"
#include "cpu/team.h"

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

#include "cpu/elementwise-inl.h"
#include "cpu/images-inl.h"
#include "cpu/matmul-inl.h"

#include "cpu/classifier-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

class FastBackend final : public PlainBackend {
 public:
  explicit FastBackend(int threads) : team_(threads), onednn_(threads) {}

  std::string details() const override {
    if (HWY_TARGET == HWY_AVX3) return "AVX-512";
    if (HWY_TARGET == HWY_AVX2) return "AVX2";
    return HWY_TARGET == HWY_NEON ? "NEON" : "portable";
  }

  ImageOps& image_ops() override { return images_; }

  void gather(const Batch& batch, Matrix x, int32_t* labels) override {
    const Samples& samples = batch.samples;
    constexpr int kAhead = 4;
    for (int r = 0; r < batch.rows; ++r) {
      const uint8_t* upcoming =
          pixels_at(samples, position_of(batch, std::min(r + kAhead, batch.rows - 1)));
      for (int i = 0; i < samples.features; i += 64) __builtin_prefetch(upcoming + i);
      normalise(pixels_at(samples, position_of(batch, r)), samples, x[r]);
      labels[r] = label_at(samples, position_of(batch, r));
    }
  }

  // Here and in backward a thread takes the same rows of the weights, which stay in its cache.
  void linear_forward(const LinearParams& layer, Matrix x, Matrix y) override {
    if (work(layer, x.rows) >= kLargeGemm) {
      onednn_.multiply(columns_of(x), columns_of(layer.weight).t(), /*keep=*/false, columns_of(y));
      return add_bias(layer, y);
    }
    team_.share(work(layer, x.rows), y.cols, [&](int begin, int end) {
      dot_rows<kRegisters == 32 ? 6 : 3, 4>([&](int r) -> const float* { return x[r]; },
                                            layer.weight, /*scale=*/1, layer.bias.data, layer.relu,
                                            y, begin, end);
    });
  }

  void linear_backward(const LinearParams& layer, Matrix x, Matrix y, Matrix dy, Matrix dx,
                       GradientSink sink) override {
    if (layer.relu) relu_backward(y, dy);
    if (dx.data != nullptr) {
      team_.share(work(layer, x.rows), dx.rows, [&](int begin, int end) {
        sum_rows({dy.data, dy.stride(), 1}, layer.weight, /*keep=*/false, 1, dx, begin, end);
      });
    }
    const GradientTarget target(layer, sink);
    team_.share(work(layer, x.rows), dy.cols, [&](int begin, int end) {
      sum_rows({dy.data, 1, dy.stride()}, x, target.keep, target.scale, target.weight, begin, end);
    });
    bias_backward(dy, target);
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
    if (features % kRowAlignment != 0 || logits.cols > kMaxClasses) return false;
    for (int r = 0; r < batch.rows; ++r) labels[r] = label_at(batch.samples, position_of(batch, r));

    team_.share(work(layer, batch.rows), batch.rows,
                [&](int begin, int end) { classifier_forward(batch, layer, logits, begin, end); });
    loss_backward(criterion, logits, labels, scale, logits, loss);
    const GradientTarget target(layer, sink);
    team_.share(work(layer, batch.rows), features / kLanes, [&](int begin, int end) {
      classifier_backward(batch, logits, target, begin, end);
    });
    bias_backward(logits, target);
    return true;
  }

  void update(const UpdateRule& rule, const UpdateArrays& arrays, const StepState* state) override {
    const auto kernel = rule.kind == UpdateRule::sgd ? sgd_update : adam_update;
    constexpr double kWorkPerWeight = 10;  // it is memory that an update waits for
    team_.share(kWorkPerWeight * arrays.size, arrays.size / kRowAlignment,
                [&](size_t begin, size_t end) {
                  kernel(rule, arrays, *state, begin * kRowAlignment, end * kRowAlignment);
                });
  }

 private:
  static double work(const LinearParams& layer, int rows) {
    return static_cast<double>(layer.weight.size()) * rows;
  }

  Team team_;
  OneDnn onednn_;
  FastImageOps images_{*this, team_, onednn_};
};

std::unique_ptr<Backend> make_backend(int threads) {
  return std::make_unique<FastBackend>(threads);
}

}  // namespace ddp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp {

HWY_EXPORT(make_backend);

std::unique_ptr<Backend> make_fast_backend(int threads) {
  return HWY_DYNAMIC_DISPATCH(make_backend)(threads);
}

int useful_threads(double multiply_adds) {
  return static_cast<int>(std::clamp(multiply_adds / (2 * kParallelWork), 1.0, 1024.0));
}

}  // namespace ddp
#endif

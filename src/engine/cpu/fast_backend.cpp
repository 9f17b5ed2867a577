#include "engine/cpu/fast_backend.h"

#include <gnu/libc-version.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>

#include "engine/cpu/highway.h"
#include "engine/cpu/image_kernels.h"
#include "engine/cpu/plain_backend.h"
#include "engine/ops/fusion.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/cpu/fast_backend.cpp"
#include <hwy/foreach_target.h>

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include "engine/cpu/simd-inl.h"

#include "engine/cpu/backward-inl.h"
#include "engine/cpu/elementwise-inl.h"
#include "engine/cpu/forward-inl.h"

#include "engine/cpu/classifier-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

// Each tuned() returns false, having done nothing, for a shape that it leaves to the plain form.
class FastBackend final : public PlainBackend {
 public:
  FastBackend(int threads, bool is_reproducible)
      : PlainBackend(threads),
        images_(make_image_kernels(*this, pool_, *tokens_, is_reproducible)) {}

  std::string details() const override {
    if (HWY_TARGET == HWY_AVX3) return "AVX-512";
    if (HWY_TARGET == HWY_AVX2) return "AVX2";
    return HWY_TARGET == HWY_NEON ? "NEON" : "portable";
  }

  Form run(const Op& op) override {
    const bool done = std::visit([this](const auto& own) { return tuned(own); }, op);
    return done || tokens_->run(op) || images_->run(op) ? Form::tuned : PlainBackend::run(op);
  }

  void multiply(const Products& op) override { tokens_->multiply_each(op); }

  void rewrite(Ops& ops) override {
    fuse_layers(ops);
    drop_squares(ops);
    const Gather* gather = ops.empty() ? nullptr : std::get_if<Gather>(ops.data());
    if (gather == nullptr || !gather->is_flat_and_grey()) return;
    const Tensor x = gather->x;
    // The data set's rows have no padding, so they must end where a vector does.
    if (ops.size() == 4 && x.cols() % kRowAlignment == 0) {
      Ops fused = ops;
      fuse_head(fused, kMaxClasses);
      fuse_classifier(fused);
      const auto* whole = std::get_if<Classifier>(fused.data());
      if (whole != nullptr && suits(whole->head)) ops = fused;
    }
    give_threads_copies(ops, x);
  }

 private:
  template <class Other>
  bool tuned(const Other& /*op*/) {
    return false;
  }

  // Every thread will read all of x. While that fits in a cache, it is quicker for each to gather a
  // copy of its own than to fetch the others' rows from their cores.
  void give_threads_copies(Ops& ops, Tensor x) {
    const int threads = pool_.parts(work(x));
    if (threads == 1 || x.size() > 1 << 17 || !std::holds_alternative<Gather>(ops[0])) return;
    float* copies = copies_.emplace_back(make<float>((threads - 1) * x.size())).get();
    for (Op& op : ops) {
      const auto wrap = [&]<class Part>(const Part* part) {
        if (part != nullptr && part->x.data == x.data) op = WithCopies<Part>{*part, copies};
      };
      wrap(std::get_if<Gather>(&op));
      wrap(std::get_if<Linear>(&op));
      wrap(std::get_if<LinearBackward>(&op));
    }
  }

  static Tensor copy_of(Tensor x, float* copies, int thread) {
    if (copies != nullptr && thread > 0) x.data = copies + (thread - 1) * x.size();
    return x;
  }

  template <class Part>
  bool tuned(const WithCopies<Part>& op) {
    return tuned(op.part, op.copies);
  }

  bool tuned(const Gather& op, float* copies = nullptr) {
    if (!op.is_flat_and_grey()) return false;
    const Range all{0, op.batch.size};
    pool_.parallel_for_numbered(copies != nullptr ? kParallelWork : work(op.x), all.end,
                                [&](int thread, int begin, int end) {
                                  gather_rows(op.batch, copies != nullptr ? all : Range{begin, end},
                                              copy_of(op.x, copies, thread));
                                });
    gather_labels(op);
    return true;
  }

  // With a row for each sample. Those with many go to the kernels for tokens.
  static bool is_flat(Tensor x, Tensor weight, Tensor bias) {
    return x.rank == 2 && bias && weight.is_aligned();
  }

  // Here and in backward a thread takes the same rows of the weights, which stay in its cache.
  bool tuned(const Linear& op, float* copies = nullptr) {
    if (!is_flat(op.x, op.weight, op.bias) || work(op.weight, op.x) >= kLargeGemm) return false;
    pool_.parallel_for_numbered(
        work(op.weight, op.x), op.y.cols(), [&](int thread, int begin, int end) {
          const Tensor x = copy_of(op.x, copies, thread);
          const auto rows = [&](int r) -> const float* { return x[r]; };
          dot_rows<3, kRegisters / 4>(rows, op.weight, /*scale=*/1, op.bias[0], op.relu, op.y,
                                      begin, end);
        });
    return true;
  }

  bool tuned(const LinearBackward& op, float* copies = nullptr) {
    if (!is_flat(op.x, op.weight, op.bias)) return false;
    const Range units{0, op.dy.cols()};
    const Range vectors{0, vectors_in(op.x.cols())};
    if (!op.dx) {
      pool_.parallel_for_numbered(work(op.weight, op.x), units.end,
                                  [&](int thread, int begin, int end) {
                                    BackwardParts parts{op};
                                    parts.x = copy_of(op.x, copies, thread);
                                    parts.weights({begin, end}, vectors);
                                    parts.biases({begin, end});
                                  });
      return true;
    }
    // By columns, dx reads no weight that another thread may be updating.
    pool_.parallel_for(2 * work(op.weight, op.x), vectors.end, [&](int begin, int end) {
      const BackwardParts parts{op};
      parts.inputs({begin, end});
      if (!op.dweight) return;
      parts.weights(units, {begin, end});
      const auto unit_at = [&](int64_t v) { return static_cast<int>(v * units.end / vectors.end); };
      parts.biases({unit_at(begin), unit_at(end)});
    });
    return true;
  }

  bool tuned(const Loss& op) {
    if (op.criterion.kind == Criterion::mse || !op.total || op.logits.rank != 2 ||
        op.labels.type == Tensor::f32)
      return false;
    const float scale = op.batch.scale * op.weight;
    const float smoothing = op.criterion.smoothing;
    const int32_t* labels = op.labels.as<int32_t>();
    op.finish({smoothing == 0
                   ? softmax_cross_entropy(op.logits, labels, scale, op.dlogits)
                   : smoothed_cross_entropy(smoothing, op.logits, labels, scale, op.dlogits)});
    return true;
  }

  static bool suits(const Head& head) {
    return head.loss.criterion.kind == Criterion::cross_entropy && head.forward.y.cols() > 1 &&
           head.forward.weight.is_aligned();
  }

  bool tuned(const Classifier& op) {
    const MicroBatch& batch = op.gather.batch;
    const Linear& layer = op.head.forward;
    gather_labels(op.gather);
    const RelativeLayer relative = relative_to_last(
        layer, batch.samples.affine->shift, scratch(layer.y.cols() * row_stride(layer.x.cols())));
    pool_.parallel_for(work(layer.weight, layer.x), batch.size, [&](int begin, int end) {
      classifier_forward(batch, relative, layer.y, {begin, end});
    });
    tuned(op.head.loss);
    pool_.parallel_for(work(layer.weight, layer.x), layer.x.cols() / kLanes,
                       [&](int begin, int end) {
                         classifier_backward(batch, op.head.backward, {begin, end});
                       });
    return true;
  }

  // As many sums as the widest vector has lanes keep the order the same on every processor.
  bool tuned(const Clip& op) {
    const std::span all(op.gradients[0], op.gradients.size());
    std::array<double, kRowAlignment> sums{};
    for (size_t i = 0; i < all.size(); i += sums.size()) {
      for (size_t j = 0; j < sums.size(); ++j) sums[j] += double{all[i + j]} * all[i + j];
    }
    op.finish({std::accumulate(sums.begin(), sums.end(), 0.0)});
    const float factor = op.factor[0][0];
    for (float& gradient : all.first(factor >= 1 ? 0 : all.size())) gradient *= factor;
    return true;
  }

  bool tuned(const Update& op) {
    const auto kernel = op.rule.kind == UpdateRule::sgd ? sgd_update : adam_update;
    pool_.parallel_for(work(op.weights) / 3, op.weights.rows(),
                       [&](int begin, int end) { kernel(op, begin, end); });
    return true;
  }

  float* scratch(size_t floats) { return scratch_.at_least(floats, *this); }

  ScratchFloats scratch_;
  std::vector<std::shared_ptr<float>> copies_;
  std::unique_ptr<TokenKernels> tokens_ = make_token_kernels(*this, pool_);
  std::unique_ptr<Kernels> images_;
};

std::unique_ptr<Backend> make_backend(int threads, bool is_reproducible) {
  return std::make_unique<FastBackend>(threads, is_reproducible);
}

}  // namespace ddp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp {

HWY_EXPORT(make_backend);
HWY_EXPORT(average_rows);

std::unique_ptr<Backend> make_fast_backend(int threads, bool is_reproducible) {
  return HWY_DYNAMIC_DISPATCH(make_backend)(threads, is_reproducible);
}

void average_rows(Tensor m, int begin, int end) {
  HWY_DYNAMIC_DISPATCH(average_rows)(m, begin, end);
}

std::string cpu_libraries() { return std::string("glibc ") + gnu_get_libc_version(); }

int useful_threads(double multiply_adds) {
  return static_cast<int>(std::clamp(multiply_adds / (2 * kParallelWork), 1.0, 1024.0));
}

// A part's activations are still in the cache when backward wants them. With larger weights it is
// they that have to be fetched, and once is best.
int cached_micro_batch(int samples, double multiply_adds, int threads) {
  const int part = 128 * threads;
  return samples > 2 * part && multiply_adds < (1 << 20) ? part : samples;
}

}  // namespace ddp
#endif

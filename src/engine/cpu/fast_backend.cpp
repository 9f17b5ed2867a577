#include "engine/cpu/fast_backend.h"

#include <gnu/libc-version.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <optional>
#include <span>
#include <utility>

#include "engine/cpu/fusions.h"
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
#include "engine/cpu/draw-inl.h"
#include "engine/cpu/elementwise-inl.h"
#include "engine/cpu/forward-inl.h"

#include "engine/cpu/classifier-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

// Here and in the other two sets of kernels, suits() tells which shapes tuned() takes.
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

  Form form_of(const Op& op) const override {
    const bool is_tuned = op.visit([](const auto& own) { return suits(own); }) ||
                          tokens_->has_kernel(op) || images_->has_kernel(op);
    return is_tuned ? Form::tuned : Form::plain;
  }

  void run(const Op& op) override {
    if (op.visit([](const auto& own) { return suits(own); }))
      return op.visit([this](const auto& own) { this->tuned(own); });
    if (tokens_->has_kernel(op)) return tokens_->run(op);
    if (images_->has_kernel(op)) return images_->run(op);
    PlainBackend::run(op);
  }

  void multiply(const BatchedMatmul& op) override { tokens_->multiply_each(op); }

  AttentionForm attention_form(const Tensor& /*y*/, int /*heads*/) const override {
    return AttentionForm::tiled;
  }

  void rewrite(OpList& list) override {
    fuse_layers(list);
    Ops& ops = list.ops;
    const Gather* gather = ops.empty() ? nullptr : ops[0].get_if<Gather>();
    if (gather == nullptr || !suits(*gather)) return;
    if (const std::optional<LinearClassifier> whole = as_classifier(ops)) {
      ops = {*whole};
    } else {
      give_threads_copies(ops, gather->x);
    }
  }

  void rewrite_step(OpList& step) override { fuse_sgd(step); }

 private:
  template <class Other>
  static bool suits(const Other& /*op*/) {
    return false;
  }
  template <class Other>
  void tuned(const Other& /*op*/) {}

  static std::optional<LinearClassifier> as_classifier(const Ops& ops) {
    if (ops.size() != 4) return std::nullopt;
    const Gather& gather = *ops[0].get_if<Gather>();
    const auto* layer = ops[1].get_if<Linear>();
    const auto* loss = ops[2].get_if<Loss>();
    const auto* backward = ops[3].get_if<LinearBackward>();
    if (layer == nullptr || loss == nullptr || backward == nullptr) return std::nullopt;
    const bool is_chain = layer->x.data == gather.x.data &&
                          loss->labels.data == gather.labels.data && layer->epilogue.is_empty() &&
                          backward->dbias;
    // The data set's rows have no padding, so they must end where a vector does.
    const bool has_kernel = gather.x.cols() % kRowAlignment == 0 && layer->weight.is_aligned() &&
                            layer->y.cols() > 1 && layer->y.cols() <= kMaxClasses && suits(*loss);
    if (!is_chain || !has_kernel) return std::nullopt;
    return LinearClassifier{
        .gather = gather, .forward = *layer, .loss = *loss, .backward = *backward};
  }

  // Every thread will read all of x. While that fits in a cache, it is quicker for each to gather a
  // copy of its own than to fetch the others' rows from their cores.
  void give_threads_copies(Ops& ops, Tensor x) {
    const int threads = pool_.parts(work(x));
    if (threads == 1 || x.size() > 1 << 17) return;
    float* copies = copies_.emplace_back(make<float>((threads - 1) * x.size())).get();
    for (Op& op : ops) {
      const auto wrap = [&]<class Part>(const Part* part) {
        if (part != nullptr && part->x.data == x.data && suits(*part))
          op = WithCopies<Part>{*part, copies};
      };
      wrap(op.get_if<Gather>());
      wrap(op.get_if<Linear>());
      wrap(op.get_if<LinearBackward>());
    }
  }

  static Tensor copy_of(Tensor x, float* copies, int thread) {
    if (copies != nullptr && thread > 0) x.data = copies + (thread - 1) * x.size();
    return x;
  }

  // Calls visit() with the fusion of this backend's that it holds. Returns whether there is one.
  template <class Visit>
  static bool visit_fusion(const CustomOp& op, const Visit& visit) {
    const auto take = [&](const auto* fusion) {
      if (fusion != nullptr) visit(*fusion);
      return fusion != nullptr;
    };
    return take(op.get_if<LinearClassifier>()) || take(op.get_if<WithCopies<Gather>>()) ||
           take(op.get_if<WithCopies<Linear>>()) || take(op.get_if<WithCopies<LinearBackward>>());
  }
  static bool suits(const CustomOp& op) {
    return visit_fusion(op, [](const auto&) {});
  }
  void tuned(const CustomOp& op) {
    visit_fusion(op, [this](const auto& fusion) { this->tuned(fusion); });
  }

  template <class Part>
  void tuned(const WithCopies<Part>& op) {
    tuned(op.part, op.copies);
  }

  static bool suits(const Gather& op) { return op.is_flat_and_grey(); }
  void tuned(const Gather& op, float* copies = nullptr) {
    const Range all{0, op.batch.size};
    pool_.parallel_for_numbered(copies != nullptr ? kParallelWork : work(op.x), all.end,
                                [&](int thread, int begin, int end) {
                                  gather_rows(op.batch, copies != nullptr ? all : Range{begin, end},
                                              copy_of(op.x, copies, thread));
                                });
    gather_labels(op);
  }

  // Whether a layer has one row for each sample. Those with many go to the kernels for tokens.
  static bool is_flat(Tensor x, Tensor weight, Tensor bias) {
    return x.rank == 2 && bias && weight.is_aligned();
  }

  static bool suits(const Linear& op) {
    return is_flat(op.x, op.weight, op.bias) && op.epilogue.is_at_most_relu() &&
           work(op.weight, op.x) < kLargeGemm;
  }
  // Here and in backward a thread takes the same rows of the weights, which stay in its cache.
  void tuned(const Linear& op, float* copies = nullptr) {
    pool_.parallel_for_numbered(
        work(op.weight, op.x), op.y.cols(), [&](int thread, int begin, int end) {
          const Tensor x = copy_of(op.x, copies, thread);
          const auto rows = [&](int r) -> const float* { return x[r]; };
          dot_rows<3, kRegisters / 4>(rows, op.weight, /*scale=*/1, op.bias[0],
                                      op.epilogue.activation == Epilogue::relu, op.y, begin, end);
        });
  }

  static bool suits(const LinearBackward& op) {
    return is_flat(op.x, op.weight, op.bias) && !op.has_gelu;
  }
  void tuned(const LinearBackward& op, float* copies = nullptr) {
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
      return;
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
  }

  static bool suits(const DrawWeights& op) {
    return op.init.kind == Init::normal && op.init.size != 0 && op.weights.cols() >= 32;
  }
  void tuned(const DrawWeights& op) {
    pool_.parallel_for(work(op.weights), static_cast<int>(op.weights.rows()),
                       [&](int begin, int end) {
                         for (int r = begin; r < end; ++r) draw_normal_row(op, r);
                       });
  }

  static bool suits(const Loss& op) {
    return op.criterion.kind == Criterion::cross_entropy && op.total && op.logits.rank == 2 &&
           op.labels.type == Tensor::i32 && !op.sample_weights;
  }
  void tuned(const Loss& op) {
    const float scale = op.batch.scale * op.weight;
    const float smoothing = op.criterion.smoothing;
    const int32_t* labels = op.labels.as<int32_t>();
    const auto is_left_out = [](int32_t label) { return label < 0; };
    if (std::any_of(labels, labels + op.logits.count(), is_left_out)) return PlainBackend::run(op);
    op.finish({smoothing == 0
                   ? softmax_cross_entropy(op.logits, labels, scale, op.dlogits)
                   : smoothed_cross_entropy(smoothing, op.logits, labels, scale, op.dlogits)});
  }

  void tuned(const LinearClassifier& op) {
    const MicroBatch& batch = op.gather.batch;
    const Linear& layer = op.forward;
    gather_labels(op.gather);
    const RelativeLayer relative =
        relative_to_last(layer, batch.samples.affine->shift, scratch(layer.weight.size()));
    pool_.parallel_for(work(layer.weight, layer.x), batch.size, [&](int begin, int end) {
      classifier_forward(batch, relative, layer.y, {begin, end});
    });
    tuned(op.loss);
    pool_.parallel_for(work(layer.weight, layer.x), layer.x.cols() / kLanes,
                       [&](int begin, int end) {
                         classifier_backward(batch, op.backward, {begin, end});
                       });
  }

  static bool suits(const SumSquares& /*op*/) { return true; }
  // As many sums as the widest vector has lanes keep the order the same on every processor.
  void tuned(const SumSquares& op) {
    const std::span all(op.gradients[0], op.gradients.size());
    std::array<double, kRowAlignment> sums{};
    for (size_t i = 0; i < all.size(); i += sums.size()) {
      for (size_t j = 0; j < sums.size(); ++j) sums[j] += double{all[i + j]} * all[i + j];
    }
    op.finish({std::accumulate(sums.begin(), sums.end(), 0.0)});
  }

  static bool suits(const Update& /*op*/) { return true; }
  void tuned(const Update& op) {
    const auto kernel = op.rule.kind == UpdateRule::sgd ? sgd_update : adam_update;
    pool_.parallel_for(work(op.weights) / 3, op.weights.rows(),
                       [&](int begin, int end) { kernel(op, begin, end); });
  }

  static bool suits(const MoveAverage& op) { return op.average.is_packed(); }
  static void tuned(const MoveAverage& op) {
    for (ptrdiff_t i = 0; i < op.average.size(); i += kLanes)
      move_average(op.average[0] + i, load(op.values[0] + i), op.rate);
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

#include "cuda/operations.h"

#include <utility>

#include "cuda/attention.h"
#include "cuda/cross_entropy.cuh"
#include "cuda/dense.h"
#include "cuda/embedding.cuh"
#include "cuda/image_kernels.h"
#include "cuda/linear.cuh"
#include "cuda/transformer.cuh"
#include "cuda/update.cuh"
#include "engine/ops/small_conv.h"

namespace ddp::cuda {

namespace {

// Which operations have a tuned form, and for which shapes.
template <class Other>
bool is_tuned(const Other& /*op*/) {
  return std::is_same_v<Other, Linear> || std::is_same_v<Other, LinearBackward> ||
         std::is_same_v<Other, Conv> || std::is_same_v<Other, ConvBackward> ||
         std::is_same_v<Other, Attention> || std::is_same_v<Other, AttentionBackward>;
}
bool is_tuned(const CustomOp& op) { return op.is_fusion(); }
bool is_tuned(const Cast& op) { return op.y.is_aligned(); }
bool is_tuned(const Add& op) { return op.y.is_aligned(); }

// The kernel that run_tuned() has for it, if any.
template <class Other>
std::nullptr_t kernel_for(const Other& /*op*/) {
  return nullptr;
}
const char* kernel_for(const SumSquares& /*op*/) { return kUpdateKernel; }
const char* kernel_for(const Update& /*op*/) { return kUpdateKernel; }
const char* kernel_for(const Loss& op) { return suits_tuned(op) ? kCrossEntropyKernel : nullptr; }
const char* kernel_for(const EmbeddingBackward& op) {
  return suits_tuned(op) ? kEmbeddingKernel : nullptr;
}

}  // namespace

struct Operations::Forms {
  Operations& owner;
  const Stream& stream;
  Blas& blas;
  Convolver* convolver;
  GpuLoops on;

  template <class Other>
  void run(const Other& op) {
    if constexpr (!std::is_null_pointer_v<decltype(kernel_for(op))>) {
      const char* kernel = kernel_for(op);
      if (kernel != nullptr && owner.uses(kernel)) return run_tuned(on, op);
    }
    op.run(on);
  }

  void run(const Cast& op) { elementwise(op.y, VectorisedCast{op}); }
  void run(const Add& op) { elementwise(op.y, VectorisedAdd{op}); }

  void run(const Linear& op) {
    const bool adds_only_bias = op.bias && op.epilogue.is_empty() && op.bias.type == op.y.type;
    if (adds_only_bias && op.x.rows() > 0 &&
        blas.try_planned({{op.x}, transposed(op.weight), op.y, /*keeps=*/false, op.bias}))
      return;
    multiply(op);
    finish(op);
  }

  void run(const LinearBackward& op) {
    if (op.dbias || op.relu_y) sum_bias(op);
    multiply(op);
  }

  void run(const Attention& op) {
    if (!op.fused.log_sums) return op.run(on, vectorised);
    run_fused(on.stream, op);
    op.surplus().run(on);
  }
  void run(const AttentionBackward& op) {
    if (!op.fused.log_sums) return op.run(on, vectorised);
    run_fused(on.stream, on.gpu, op);
    op.surplus().run(on);
  }
  static VectorisedSoftmax vectorised(const Softmax& softmax) { return {softmax}; }

  void run(const CustomOp& op) {
    if (const auto* step = op.get_if<DenseStep>()) return run_dense(stream, *step);
    if (const auto* update = op.get_if<DenseUpdate>()) return run_dense(stream, *update);
    if (const auto* scores = op.get_if<DenseEvaluation>()) return run_dense(stream, *scores);
    if (run_if_any_of<FusedNorm, FusedNormBackward, DirectConv, DirectConvBackward, GatherUnfolded>(
            op))
      return;
    if (const auto* work = op.get_if<OnSecondStream>()) return owner.run_on_second_stream(*work);
    if (op.get_if<JoinStreams>() != nullptr) return owner.stream_.follow(*owner.second_stream_);
    const Head* head = op.get_if<Head>();
    if (head == nullptr) return op.run(on);
    multiply(head->forward);
    launch(head_kernel, blocks_for(head->forward.y.rows(), kWarps, kMostHeadBlocks), kThreads,
           on.stream, head->forward.bias, head->loss, BiasGradient{head->backward, on.scratch});
    multiply(head->backward);
  }

  template <class... Each>
  bool run_if_any_of(const CustomOp& op) const {
    return ((op.get_if<Each>() != nullptr && (run_tuned(on, *op.get_if<Each>()), true)) || ...);
  }

  // A convolution's algorithm never depends on a clock.
  template <class Direction>
  void run_untimed(const Direction& op) {
    const bool timed_before = std::exchange(blas.times_plans, false);
    run_reshaped(on, convolver, op);
    blas.times_plans = timed_before;
  }

  // For more than one pixel, a small convolution's products would be many, and each too small.
  void run(const Conv& op) {
    if (op.y.count() == 0) return;
    if (op.reshaping.kind != Reshaping::none) {
      run_untimed(op);
    } else if (op.y.area() == 1) {
      small_conv(op, blas);
    } else {
      convolver->convolve(op);
    }
    Linear bias_alone{};
    bias_alone.bias = op.bias;
    bias_alone.y = op.y;
    finish(bias_alone);
  }

  void run(const ConvBackward& op) {
    LinearBackward bias_alone{};
    bias_alone.dy = op.dy;
    bias_alone.dbias = op.dbias;
    if (op.dbias) sum_bias(bias_alone);
    if (op.dy.count() > 0 && op.reshaping.kind != Reshaping::none) return run_untimed(op);
    if (op.dy.count() > 0 && op.dy.area() > 1) return convolver->convolve(op);
    if (op.dweight && !op.dweight.accumulate) zero(op.dweight);
    if (op.dx && op.dy.count() > 0) zero(op.dx);
    if (op.dy.count() > 0) small_conv(op, blas);
  }

  // For an operation that has both element() and vector().
  template <class Either>
  void elementwise(const Tensor& all, const Either& op) const {
    if (all.is_aligned()) {
      on.vectors(all, op);
    } else {
      on.elements(all, op);
    }
  }

  void finish(const Linear& op) const {
    if (op.bias || !op.epilogue.is_empty()) elementwise(op.y, LinearFinish{op});
  }

  void sum_bias(const LinearBackward& op) const {
    const BiasGradient sums{op, on.scratch};
    if (op.dy.is_aligned()) {
      sum_columns(on.stream, op.dy, sums, on.scratch);
    } else {
      on.columns(op.dy, sums);
    }
  }

  void multiply(const Linear& op) {
    if (op.x.rows() > 0) blas.multiply({op.x}, transposed(op.weight), /*keep=*/false, op.y);
  }

  // After the kernel that set alpha and beta. dx comes first: fused SGD changes the weights.
  void multiply(const LinearBackward& op) {
    if (op.x.rows() == 0) {
      if (op.dweight && !op.dweight.accumulate) zero(op.dweight);
      return;
    }
    if (op.dx) blas.multiply({op.dy}, {op.weight}, /*keep=*/false, op.dx);
    if (op.has_gelu) on.elements(op.x, ThroughGelu{op});
    if (op.fused_sgd) {
      blas.multiply(&on.scratch->alpha, transposed(op.dy), {op.x}, &on.scratch->beta, op.dweight);
    } else if (op.dweight) {
      blas.multiply(transposed(op.dy), {op.x}, op.dweight.accumulate, op.dweight);
    }
  }

  void zero(const Tensor& all) const { stream.zero(all.data, all.bytes()); }
};

void Operations::prepare(const Ops& ops) {
  for (const Op& op : ops) {
    const auto* conv = op.get_if<Conv>();
    if (!convolver_ && conv != nullptr && conv->reshaping.kind != Reshaping::product)
      convolver_ = make_convolver(stream_, precision_, gpu_.is_reproducible);
    if (!second_ && op.is_any_of<OnSecondStream>())
      second_ = std::make_unique<Operations>(second_stream_.emplace(), precision_, gpu_, memory_);
  }
  if (!second_) return;
  if (convolver_ && !second_->convolver_)
    second_->convolver_ = make_convolver(*second_stream_, precision_, gpu_.is_reproducible);
  second_->blas_.start();
}

// It has libraries of its own, since their workspaces cannot be shared.
void Operations::run_on_second_stream(const OnSecondStream& work) {
  second_stream_->follow(stream_);
  second_->blas_.uses_plans = blas_.uses_plans;
  second_->run(work.conv);
  if (work.widening.term) second_->run(work.widening);
}

void Operations::avoid(const std::string& kernel) {
  avoided_.insert(kernel);
  blas_.uses_plans = uses(kMatmulKernel);
  stream_.zero(scratch_.get(), sizeof(Scratch));  // a kernel that went wrong may have left a count
}

const char* Operations::kernel_of(Op op) const {
  const char* kernel = op.visit([](const auto& own) -> const char* { return kernel_for(own); });
  if (kernel == nullptr) kernel = op.signature().kernel;
  if (kernel == nullptr && op.is_any_of<Linear, LinearBackward, Head, Conv>())
    kernel = kMatmulKernel;
  return kernel != nullptr && uses(kernel) ? kernel : nullptr;
}

Form Operations::form_of(const Op& op) const {
  const bool has_own_form = op.visit([](const auto& own) { return is_tuned(own); });
  return has_own_form || kernel_of(op) != nullptr ? Form::tuned : Form::plain;
}

void Operations::run(const Op& op) {
  Forms forms{
      *this, stream_, blas_, convolver_.get(), {stream_.get(), scratch_.get(), &blas_, gpu_}};
  op.visit([&](const auto& own) { forms.run(own); });
}

}  // namespace ddp::cuda

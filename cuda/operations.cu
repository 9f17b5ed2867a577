#include "cuda/operations.h"

#include "cuda/batch_norm.cuh"
#include "cuda/linear.cuh"
#include "cuda/transformer.cuh"
#include "engine/ops/small_conv.h"

namespace ddp::cuda {

struct Operations::Forms {
  const Stream& stream;
  Blas& blas;
  Convolver* convolver;
  GpuLoops on;

  template <class Other>
  Form operator()(const Other& op) {
    op.run(on);
    return Form::plain;
  }

  // No rewrite makes these two for a GPU.
  template <class Part>
  Form operator()(const WithCopies<Part>& op) {
    return (*this)(op.part);
  }
  Form operator()(const Classifier& op) {
    (*this)(op.gather);
    return (*this)(op.head);
  }

  Form operator()(const Cast& op) { return widely(op.y, WideCast{op}, op); }
  Form operator()(const Add& op) { return widely(op.y, WideAdd{op}, op); }

  Form operator()(const Linear& op) {
    multiply(op);
    add_bias(op);
    return Form::tuned;
  }

  Form operator()(const LinearGelu& op) { return multiply_and(WideBiasGelu{op}); }
  Form operator()(const LinearAdd& op) { return multiply_and(WideBiasAdd{op}); }

  Form operator()(const LinearBackward& op) {
    if (op.dbias || op.relu_y) sum_bias(op);
    multiply(op);
    return Form::tuned;
  }

  Form operator()(const GeluLinearBackward& op) {
    multiply(op.to_input());
    if (op.layer.x.is_aligned()) {
      on.fours(op.layer.x, WideGeluBackward{op});
    } else {
      op.between_products(on);
    }
    return (*this)(op.to_weights());
  }

  // Its products go to cuBLAS, one head of all samples at a time. So only one head's scores are in
  // memory at once, and backward works them out again.
  Form operator()(const Attention& op) { return attend(op); }
  Form operator()(const AttentionBackward& op) { return attend(op); }

  template <class Direction>
  Form attend(const Direction& op) {
    op.run(on, [](const Softmax& softmax) { return WideSoftmax{softmax}; });
    return Form::tuned;
  }

  static bool is_in_fours(const Tensor& x) { return x.is_aligned() && x.cols() % 4 == 0; }

  Form operator()(const LayerNorm& op) {
    if (!is_in_fours(op.x)) return operator()<LayerNorm>(op);
    on.rows(op.x.rows(), op.x.cols(), WideLayerNorm{op});
    return Form::tuned;
  }

  Form operator()(const LayerNormBackward& op, const Tensor& shortcut = {}) {
    if (!is_in_fours(op.x)) return operator()<LayerNormBackward>(op);
    const WideLayerNormBackward wide{op, shortcut};
    sum_columns(on.stream, op.x, wide, on.scratch);
    on.rows(op.x.rows(), op.x.cols(), wide);
    return Form::tuned;
  }

  Form operator()(const LayerNormBackwardAdd& op) {
    if (!is_in_fours(op.first.x)) return operator()<LayerNormBackwardAdd>(op);
    return (*this)(op.first, op.second.a);
  }

  Form operator()(const Head& op) {
    multiply(op.forward);
    launch(head_kernel, blocks_for(op.forward.y.rows(), kWarps, kMostHeadBlocks), kThreads,
           on.stream, AddBias{op.forward.bias, op.forward.y, /*relu=*/false}, op.loss,
           BiasGradient{op.backward, on.scratch});
    multiply(op.backward);
    return Form::tuned;
  }

  // For more than one pixel, a small convolution's products would be many, and each too small.
  Form operator()(const Conv& op) {
    if (op.x.count() > 0) op.y.area() == 1 ? small_conv(op, blas) : convolver->convolve(op);
    add_bias({{}, {}, op.bias, op.y});
    return Form::tuned;
  }

  Form operator()(const ConvBackward& op) {
    if (op.dbias) sum_bias({{}, {}, {}, op.dy, {}, op.dbias, {}});
    if (op.x.count() > 0 && op.dy.area() > 1) {
      convolver->convolve(op);
      return Form::tuned;
    }
    if (op.dweight && !op.dweight.accumulate) zero(op.dweight);
    if (op.dx && op.x.count() > 0) zero(op.dx);
    if (op.x.count() > 0) small_conv(op, blas);
    return Form::tuned;
  }

  Form operator()(const BatchNorm& op) {
    if (!op.x.is_packed() || op.x.count() == 0) return operator()<BatchNorm>(op);
    return normalise(op.training ? op.x : op.x.slice(0, 0), WideBatchNorm{op});
  }

  Form operator()(const BatchNormBackward& op) {
    if (!op.x.is_packed()) return operator()<BatchNormBackward>(op);
    return normalise(op.x, WideBatchNormBackward{op});
  }

  template <class Norm>
  Form normalise(const Tensor& summed, const Norm& op) const {
    sum_columns(on.stream, summed, op, on.scratch);
    on.fours(op.x, op);
    return Form::tuned;
  }

  template <class Wide, class Plain>
  Form widely(const Tensor& all, const Wide& wide, const Plain& plain) const {
    all.is_aligned() ? on.fours(all, wide) : on.elements(all, plain);
    return all.is_aligned() ? Form::tuned : Form::plain;
  }

  void add_bias(const Linear& op) const {
    if (op.bias || op.relu) widely(op.y, WideBias{op}, AddBias{op.bias, op.y, op.relu});
  }

  void sum_bias(const LinearBackward& op) const {
    const BiasGradient sums{op, on.scratch};
    op.dy.is_aligned() ? sum_columns(on.stream, op.dy, sums, on.scratch) : on.columns(op.dy, sums);
  }

  template <class Wide>
  Form multiply_and(const Wide& op) {
    multiply(op.first);
    if (op.first.y.is_aligned()) {
      on.fours(op.first.y, op);
    } else {
      add_bias(op.first);
      (*this)(op.second);
    }
    return Form::tuned;
  }

  void multiply(const Linear& op) {
    if (op.x.rows() > 0) blas.multiply({op.x}, transposed(op.weight), /*keep=*/false, op.y);
  }

  // After the kernel that set alpha and beta. dx comes first: fused SGD changes the weights.
  void multiply(const LinearBackward& op) {
    if (op.x.rows() > 0) {
      if (op.dx) blas.multiply({op.dy}, {op.weight}, /*keep=*/false, op.dx);
      if (op.dbias) {
        blas.multiply(&on.scratch->alpha, transposed(op.dy), {op.x}, &on.scratch->beta, op.dweight);
      } else if (op.dweight) {
        blas.multiply(transposed(op.dy), {op.x}, op.dweight.accumulate, op.dweight);
      }
    } else if (op.dweight && !op.dweight.accumulate) {
      zero(op.dweight);
    }
  }

  void zero(const Tensor& all) const { stream.zero(all.data, all.bytes()); }
};

void Operations::prepare(const Ops& ops) {
  for (const Op& op : ops) {
    if (!convolver_ && std::holds_alternative<Conv>(op))
      convolver_ = make_convolver(stream_, precision_, is_reproducible_);
  }
}

Form Operations::run(const Op& op) {
  return std::visit(
      Forms{stream_, blas_, convolver_.get(), {stream_.get(), scratch_.get(), &blas_}}, op);
}

}  // namespace ddp::cuda

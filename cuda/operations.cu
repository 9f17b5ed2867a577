#include "cuda/operations.h"

#include "cuda/batch_norm.cuh"
#include "cuda/linear.cuh"
#include "ops/small_conv.h"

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

  Form operator()(const Linear& op) {
    multiply(op);
    on.elements(op.y, AddBias{op.bias, op.y, op.relu});
    return Form::tuned;
  }

  Form operator()(const LinearBackward& op) {
    if (op.dbias || op.relu_y) on.columns(op.dy, BiasGradient{op, on.scratch});
    multiply(op);
    return Form::tuned;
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
    if (op.bias) on.elements(op.y, AddBias{op.bias, op.y, /*relu=*/false});
    return Form::tuned;
  }

  Form operator()(const ConvBackward& op) {
    if (op.dbias)
      on.columns(op.dy, BiasGradient{{{}, {}, {}, op.dy, {}, op.dbias, {}}, on.scratch});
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
    return widely(op.training ? op.x : op.x.slice(0, 0), WideBatchNorm{op});
  }

  Form operator()(const BatchNormBackward& op) {
    if (!op.x.is_packed()) return operator()<BatchNormBackward>(op);
    return widely(op.x, WideBatchNormBackward{op});
  }

  template <class Norm>
  Form widely(const Tensor& summed, const Norm& op) const {
    sum_columns(on.stream, summed, op, on.scratch);
    for_each(on.stream, op.x.size(), 4, op);
    return Form::tuned;
  }

  void multiply(const Linear& op) {
    if (op.x.rows() > 0) blas.multiply({op.x}, transposed(op.weight), /*keep=*/false, op.y);
  }

  // After the kernel that set alpha and beta. dx comes first: fused SGD changes the weights.
  void multiply(const LinearBackward& op) {
    if (op.x.rows() > 0) {
      if (op.dx) blas.multiply({op.dy}, {op.weight}, /*keep=*/false, op.dx);
      if (op.dweight)
        blas.multiply(&on.scratch->alpha, transposed(op.dy), {op.x}, &on.scratch->beta, op.dweight);
    } else if (op.dweight && !op.dweight.accumulate) {
      zero(op.dweight);
    }
  }

  void zero(const Tensor& all) const { stream.zero(all.data, all.size() * sizeof(float)); }
};

void Operations::prepare(const Ops& ops) {
  for (const Op& op : ops) {
    if (!convolver_ && std::holds_alternative<Conv>(op))
      convolver_ = make_convolver(stream_, precision_);
  }
}

Form Operations::run(const Op& op) {
  return std::visit(Forms{stream_, blas_, convolver_.get(), {stream_.get(), scratch_.get()}}, op);
}

}  // namespace ddp::cuda

#pragma once

#include "engine/ops/window.h"

namespace ddp {

// A GPU's libraries run some convolutions faster in another shape. The plain form ignores this.
struct Reshaping {
  static constexpr const char* kKernel = "ReshapedConv";
  enum Kind {
    none,
    product,   // one matrix product: under a 1x1 window, or on a tiny image
    unfolded,  // a 7x7 window of stride 2 on few channels becomes a 4x1 window on 64
  };

  Kind kind = none;
  Tensor filters{};          // in the new shape, unless the weights serve as they lie
  Tensor images{};           // x unfolded
  bool is_gathered = false;  // those images come straight from the batch, and x has no memory

  Tensor images_for(const Tensor& y) const {
    return {images.data, {y.count(), y.height() + 3, y.width(), images.cols()}, images.type};
  }

  void declare(Signature& op, bool is_backward) {
    is_backward ? op.reads(filters) : op.writes(filters);
    is_backward || is_gathered ? op.reads(images) : op.writes(images);
    op.as_scratch(filters, images)
        .multiplies(0, filters, images)
        .includes(kind == product, "Product")
        .includes(kind == unfolded, "Unfolded");
    if (kind != none) op.kernel = kKernel;
  }
};

struct Conv {
  Window window;
  Tensor x;
  Tensor weight;  // (out, size, size, in)
  Tensor bias;    // (out), optional
  Tensor y;
  Reshaping reshaping{};

  void declare(Signature& op) {
    if (!reshaping.is_gathered) op.reads(x);
    op.reads(weight, bias);
    reshaping.declare(op, /*is_backward=*/false);
    op.writes(y).multiplies(static_cast<double>(y.rows()) * static_cast<double>(weight.size()), y);
    if (reshaping.kind != Reshaping::unfolded) op.multiplies(0, x, weight);
  }
  void run(HostLoops& on) const;
};

struct ConvBackward {
  Window window;
  Tensor x, weight, dy;
  Gradient dweight, dbias;  // the second is optional, or both
  Tensor dx;                // optional
  Reshaping reshaping{};
  Tensor dfilters{};  // the gradient of its filters

  // Only a matrix product gives a weight's gradient in fp32 from operands in bf16.
  void declare(Signature& op) {
    const int products = (dx ? 1 : 0) + (dweight ? 1 : 0);
    if (!reshaping.is_gathered) op.reads(x);
    op.reads(weight, dy);
    reshaping.declare(op, /*is_backward=*/true);
    op.writes(dfilters, dweight, dbias, dx)
        .as_scratch(dfilters)
        .multiplies(products * static_cast<double>(dy.rows()) * static_cast<double>(weight.size()),
                    dy, dx);
    reshaping.kind == Reshaping::unfolded ? op.multiplies(0, dfilters)
                                          : op.multiplies(0, x, weight);
    if (reshaping.kind == Reshaping::none) op.multiplies(0, dweight);
  }
  void run(HostLoops& on) const;
};

using ConvolutionOps = std::tuple<Conv, ConvBackward>;

}  // namespace ddp

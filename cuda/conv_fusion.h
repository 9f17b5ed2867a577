// What the GPU backend makes of convolutions, by rules that need no timing.
#pragma once

#include "cuda/fusion_pass.h"
#include "cuda/kernels.h"
#include "engine/ops/gpu.h"

namespace ddp::cuda {

constexpr const char* kDirectConvKernel = "DirectConv";
constexpr const char* kSecondStream = "SecondStream";

// A block takes one band of one image, and holds it in shared memory channel by channel, with a
// border of one pixel.
struct Bands {
  int height, width;  // of x
  int rows;           // of 2x2 squares in a band

  DDP_ANYWHERE int across() const { return (width + 1) / 2; }
  DDP_ANYWHERE int count() const { return ((height + 1) / 2 + rows - 1) / rows; }
  DDP_ANYWHERE int pitch() const { return 2 * across() + 2; }
  DDP_ANYWHERE int plane() const {
    return (2 * rows + 2) * pitch() | 2;
  }  // which spreads the banks

  // Of the filters and the planes, for a convolution from `in` channels to `out`.
  int convolving_bytes(int in, int out) const { return 4 * (9 * in * (out + 4) + in * plane()); }
  int weight_gradient_bytes(int in, int out) const {
    return 4 * (2 * rows * across() * out + in * plane());
  }
};

constexpr int kDirectThreads = 512;

// The channels in and out that there are kernels for.
constexpr std::pair<int, int> kDirectChannels[]{{1, 16}, {3, 16}, {16, 32}};

// y = max_pool(relu(conv(x) + bias)) in fp32: a 3x3 window with padding 1, and then 2x2 squares.
struct DirectConv {
  using IsFusion = void;
  Bands bands;
  Tensor x, weight, bias, y;
  Tensor winners;  // of y's shape: which pixel of the square won

  void declare(Signature& op) {
    op.reads(x, weight, bias)
        .writes(winners, y)
        .as_scratch(winners)
        .multiplies(static_cast<double>(x.rows()) * static_cast<double>(weight.size()))
        .includes(true, "Relu")
        .includes(true, "MaxPool");
  }
};

struct DirectConvBackward {
  using IsFusion = void;
  Bands bands;
  Tensor x, weight, winners, dy;
  Gradient dweight, dbias;  // optional, together
  Tensor dx;                // optional
  Tensor parts;             // of those two gradients: (count, bands, 10 x channels in x out)

  void declare(Signature& op) {
    const double products = (dx ? 1 : 0) + (dweight ? 0.25 : 0);
    op.reads(x, weight, winners, dy)
        .writes(parts, dweight, dbias, dx)
        .as_scratch(winners, parts)
        .multiplies(products * static_cast<double>(x.rows()) * static_cast<double>(weight.size()));
  }
};

// The batch's images go straight into the layout of an unfolded stem.
struct GatherUnfolded {
  using IsFusion = void;
  Gather gather;
  Tensor images;

  void declare(Signature& op) { op.reads(gather.batch).writes(images, gather.labels); }
};

// A weight gradient, on a second stream. It is under way until the next JoinStreams.
struct OnSecondStream {
  using IsFusion = void;
  ConvBackward conv;
  Accumulate widening{};  // optional: brings a gradient in bf16 into the array

  void declare(Signature& op) {
    conv.declare(op);
    widening.declare(op);
  }
};

// It names that work's tensors, so that they keep their memory and the gradient is not yet final.
struct JoinStreams {
  using IsFusion = void;
  OnSecondStream work;

  void declare(Signature& op) {
    work.declare(op);
    op.multiply_adds = 0;
    op.kernel = nullptr;
    op.fused_stages = {};
    op.is_only_a_wait = true;
  }
};

// These two come before mixed precision places its casts.
Replaced fuse_direct_convolutions(OpList& list, GpuSize gpu);
void reshape_convolutions(OpList& list, Precision precision);

// These two come last.
void unfold_while_gathering(OpList& list);
void overlap_weight_gradients(OpList& list);

}  // namespace ddp::cuda

// Batch norm with all that surrounds it in a residual network, as one operation each way.
#pragma once

#include "cuda/fusion_pass.h"

namespace ddp::cuda {

constexpr const char* kNormKernel = "BatchNorm";

// The kernels take 16 bytes of channels at a time.
inline int channels_in_a_pack(const Tensor& x) { return 16 / x.element_bytes(); }

// With pooling, `norm.y` is the result of a 3x3 max pool of stride 2 and padding 1 behind the ReLU.
// Without a `norm.y`, it leaves only the statistics.
struct FusedNorm {
  using IsFusion = void;
  BatchNorm norm;
  bool is_pooled = false;
  NormalisedChannels
      projection{};  // optional: the shortcut is its x, which is normalised on the way

  // For backward, a word for each pack of four pixels: a bit for each element that passed the ReLU.
  // With pooling, four bits for each pooled element: the tap that won, or 15 if none passed.
  Tensor mask{};

  void declare(Signature& op) {
    op.reads(norm.batch, norm.x, norm.weight, norm.bias, norm.shortcut)
        .reads(projection.weight, projection.bias, projection.statistics)
        .updates(norm.running_mean, norm.running_var, norm.batches_tracked)
        .writes(norm.statistics, mask, norm.y)
        .as_scratch(mask)
        .includes(static_cast<bool>(projection.weight), "BatchNorm")
        .includes(static_cast<bool>(norm.shortcut), "Add")
        .includes(norm.relu, "Relu")
        .includes(is_pooled, "MaxPool");
  }
};

// The norm's gradient is `norm.dy` + `other_dy`, taken back through the pool and the ReLU.
struct FusedNormBackward {
  using IsFusion = void;
  BatchNormBackward norm;
  bool is_pooled = false;
  Tensor mask{}, other_dy{};  // optional
  Tensor dz{};                // optional: gets that gradient, for the shortcut. It may be `norm.dy`

  void declare(Signature& op) {
    op.reads(norm.x, norm.weight, norm.dy, other_dy, mask)
        .as_scratch(mask)
        .updates(norm.statistics)
        .writes(dz, norm.dweight, norm.dbias, norm.dx)
        .includes(static_cast<bool>(other_dy), "Add")
        .includes(is_pooled, "MaxPool")
        .includes(static_cast<bool>(mask), "Relu");
  }
};

// After fuse_layers(), which has put ReLUs and shortcuts into the norms.
Replaced fuse_norms(OpList& list);

}  // namespace ddp::cuda

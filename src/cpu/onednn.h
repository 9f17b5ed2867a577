// What oneDNN does for the fast backend: large matrix products, and convolutions.
#pragma once

#include <map>

#include "nn/images/small_conv.h"

namespace ddp {

// From this many multiply-adds on, oneDNN's forward product repays its packing of both matrices.
constexpr double kLargeGemm = 1 << 28;

class OneDnn {
 public:
  explicit OneDnn(int threads);
  ~OneDnn();

  // c = a b + (keep ? c : 0)
  void multiply(Columns a, Columns b, bool keep, Columns c) const;

  // As in ImageOps, for at least one image. Images stay as they are, channels last; only weights
  // are copied into oneDNN's own layout.
  void conv_forward(const ConvParams& layer, Images x, Images y);
  void conv_backward(const ConvParams& layer, Images x, Images dy, Images dx, bool accumulate);

 private:
  class Plan;
  Plan& plan_for(const ConvParams& layer, Images x, Images y);

  int threads_;
  std::map<std::array<int, 9>, std::unique_ptr<Plan>> plans_;
};

}  // namespace ddp

// A chain's plain form, in which one lane takes all the rows. A GPU's kernel is held to it.
#pragma once

#include <algorithm>
#include <memory>

#include "engine/ops/chain.h"

namespace ddp {

// cuda/chain.cuh says what the functions do. They are marked for a GPU too, since nvcc wants that
// of all that a stage calls.
template <class Pass>
struct HostLane {
  static constexpr bool kIsBackward = Pass::kIsBackward;
  static constexpr bool is_live = true;
  using Values = Floats<kWidestChain>;

  struct Loaded {
    const Tensor* x = nullptr;
    int row = 0;
    int col = 0;

    DDP_ANYWHERE float operator[](int k) const {
      return x != nullptr && *x ? x->at(row, (col + k) % x->cols()) : 0;
    }
  };

  int count, cols, col, row, area;
  int32_t position;
  int64_t step;
  float values[kWidestChain][Pass::kParameterRoom];
  float sums[kWidestChain][Pass::kParameterRoom];

  template <class T>
  DDP_ANYWHERE static T read(const T* address) {
    return *address;
  }

  template <int kShrink = 1>
  DDP_ANYWHERE Loaded load(const Tensor& x) const {
    return {&x, row, col / kShrink};
  }
  template <int kTimes>
  DDP_ANYWHERE Loaded load_repeated(const Tensor& x) const {
    return load(x);
  }

  template <int kShrink = 1>
  DDP_ANYWHERE void store(const Tensor& y, const Values& x) const {
    for (int k = 0; y && k < count / kShrink; ++k) y.set(row, col / kShrink + k, x[k]);
  }
  template <int kTimes>
  DDP_ANYWHERE void store_folded(const Tensor& y, Values x) const {
    for (int k = count / kTimes; k < count; ++k) x[k % (count / kTimes)] += x[k];
    store<kTimes>(y, x);
  }

  template <int kTerms>
  DDP_ANYWHERE static Floats<kTerms> sum(Floats<kTerms> terms) {
    return terms;
  }
  template <class Term>
  DDP_ANYWHERE float mean(const Term& term) const {
    double total = 0;
    for (int k = 0; k < count; ++k) total += term(k);
    return static_cast<float>(total / cols);
  }
};

template <class Pass>
[[gnu::cold]] void run_chain_on_host(const Pass& op) {
  const Tensor all = op.activation();
  const ChainParameters parameters = op.parameters();
  for (int col = 0; col < op.cols; col += kWidestChain) {
    const auto lane = std::make_unique<HostLane<Pass>>();
    lane->count = std::min(op.cols - col, kWidestChain);
    lane->cols = op.cols;
    lane->col = col;
    lane->area = all.area();
    lane->position = op.state->position;
    lane->step = op.state->step;
    for (int p = 0; p < Pass::kParameters; ++p) {
      for (int k = 0; k < lane->count; ++k)
        lane->values[k][p] = lane->load(parameters.at[p].value)[k];
    }
    for (; lane->row < all.rows(); ++lane->row) op.row(*lane, op.stages.fetch(*lane));
    for (int p = 0; Pass::kIsBackward && p < Pass::kParameters; ++p) {
      const Gradient& gradient = parameters.at[p].gradient;
      for (int k = 0; gradient && k < lane->count; ++k) gradient.put(0, col + k, lane->sums[k][p]);
    }
  }
}

}  // namespace ddp

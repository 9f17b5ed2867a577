// The chains of a binarised transformer. Together they are all that lies between its products.
#pragma once

#include "app/ops/binary.h"
#include "engine/ops/stages.h"

namespace ddp {

// The MLP's width that the chains serve, in multiples of a token's.
constexpr int kWidening = 4;

// x += a narrower tensor, repeated.
struct AddRepeated : Stage {
  Tensor terms[1];
  Tensor gradient;

  void declare(Signature& op, bool is_backward) {
    op.reads(terms[0]).includes(static_cast<bool>(terms[0]), "AddRepeated");
    if (is_backward) op.writes(gradient);
  }

  template <class Lane>
  DDP_INLINE auto fetch(const Lane& lane) const {
    return lane.template load_repeated<kWidening>(terms[0]);
  }

  template <class Lane, class In, class Values>
  DDP_INLINE void forward(Lane& lane, int /*first*/, const In& in, Values& x) const {
    for (int k = 0; k < lane.count; ++k) x[k] += in[k];
  }

  template <class Lane, class In, class Values>
  DDP_INLINE void backward(Lane& lane, int /*first*/, const In& /*in*/, const Values& /*x*/,
                           Values& g) const {
    if (gradient) lane.template store_folded<kWidening>(gradient, g);
  }
};

// y = the means of neighbouring columns. So a wide row that is only averaged is never stored.
struct OutputMeans : Stage {
  Tensor y;
  Tensor dy[1];

  void declare(Signature& op, bool is_backward) {
    (is_backward ? op.reads(dy[0]) : op.writes(y)).includes(static_cast<bool>(y), "Means");
  }

  template <class Lane>
  DDP_INLINE auto fetch(const Lane& lane) const {
    using Loaded = decltype(lane.template load<kWidening>(y));
    return Lane::kIsBackward ? lane.template load<kWidening>(dy[0]) : Loaded();
  }

  template <class Lane, class In, class Values>
  DDP_INLINE void forward(Lane& lane, int /*first*/, const In& /*in*/, Values& x) const {
    if (Lane::kIsBackward) return;
    Values means = zeros(lane);
    for (int k = 0; k < lane.count; ++k) means[k / kWidening] += x[k] / kWidening;
    lane.template store<kWidening>(y, means);
  }

  template <class Lane, class In, class Values>
  DDP_INLINE void backward(Lane& lane, int /*first*/, const In& in, const Values& /*x*/,
                           Values& g) const {
    for (int k = 0; k < lane.count; ++k) g[k] += in[k / kWidening] / kWidening;
  }
};

using ToSign = Branch<Apply<Sign>, Output<1>>;

struct OfTokenWidth {
  static constexpr int kNarrowest = 512;
  static constexpr int kWidest = 1024;
  static constexpr bool kIsPointwise = false;
};

// After q, k and v, which each have one shortcut, and after attention, which has three.
template <int kShortcuts>
struct BinaryDense : Stages<Input<true>, Bias, Normalise, AddTerms<kShortcuts, true>, Apply<Rprelu>,
                            Output<1>, ToSign>,
                     OfTokenWidth {};

// The same after the MLP's first product.
struct BinaryWidening
    : Stages<Input<true>, Bias, Normalise, AddRepeated, Apply<Rprelu>, OutputMeans, ToSign> {
  static constexpr int kNarrowest = kWidening * OfTokenWidth::kNarrowest;
  static constexpr int kWidest = kWidening * OfTokenWidth::kWidest;
  static constexpr bool kIsPointwise = false;
};

// The end of a branch, and the start of the next. Each sign there has a shortcut beside it.
template <class... Signs>
using BranchEnd =
    Stages<Input<true>, Bias, Normalise, AddTerms<1, true>, Apply<Rprelu>, Apply<LayerScale>, Drop,
           AddTerms<1, false>, Output<1, true>, Normalise, Output<sizeof...(Signs)>, Signs...>;

struct BinaryAttentionEnd : BranchEnd<ToSign>, OfTokenWidth {};
struct BinaryLayerEnd : BranchEnd<ToSign, ToSign, ToSign>, OfTokenWidth {};

}  // namespace ddp

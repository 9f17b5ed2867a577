// Every operation. loops.h says what one is made of.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "engine/ops/attention.h"
#include "engine/ops/batch_norm.h"
#include "engine/ops/checks.h"
#include "engine/ops/convolution.h"
#include "engine/ops/custom_op.h"
#include "engine/ops/first_weights.h"
#include "engine/ops/input.h"
#include "engine/ops/layer_norm.h"
#include "engine/ops/loss.h"
#include "engine/ops/packing.h"
#include "engine/ops/pooling.h"
#include "engine/ops/replicas.h"
#include "engine/ops/stages.h"
#include "engine/ops/tokens.h"

namespace ddp {

// Joins the families' lists. std::tuple_cat would instantiate each tuple, which compiles slowly.
template <class... Families>
struct AnyOf;
template <class... First, class... Second, class... Rest>
struct AnyOf<std::tuple<First...>, std::tuple<Second...>, Rest...>
    : AnyOf<std::tuple<First..., Second...>, Rest...> {};
template <class... Each>
struct AnyOf<std::tuple<Each...>> {
  using Variant = std::variant<CustomOp, Each...>;
  template <class Own>
  using HeldAs = std::conditional_t<(std::is_same_v<Own, Each> || ...), Own, CustomOp>;
};

// One of the operations that backends have kernels for, or else any other as a CustomOp.
// GCC does not see through the variant that a CustomOp's bytes hold other types. Without may_alias,
// it would reorder the copies of an Op and the accesses to those.
class [[gnu::may_alias]] Op {
 public:
  template <class Own, class = decltype(std::declval<Own>().declare(std::declval<Signature&>()))>
  Op(const Own& op) : own_(std::in_place_type<HeldAs<Own>>, op) {}

  // Calls visit() with the operation as its own type, or as a CustomOp.
  template <class Visit>
  decltype(auto) visit(const Visit& visit) const {
    return std::visit(visit, own_);
  }

  // Null if it is another.
  template <class Own>
  const Own* get_if() const {
    const auto* held = std::get_if<HeldAs<Own>>(&own_);
    if constexpr (std::is_same_v<HeldAs<Own>, Own>) {
      return held;
    } else {
      return held != nullptr ? held->template get_if<Own>() : nullptr;
    }
  }

  template <class... Each>
  bool is_any_of() const {
    return ((get_if<Each>() != nullptr) || ...);
  }

  Signature signature() &;

 private:
  using Listed = AnyOf<InputOps, ElementwiseOps, LinearOps, ConvolutionOps, PoolingOps,
                       BatchNormOps, TokenOps, PackingOps, AttentionOps, LayerNormOps, ChainOps,
                       LossOps, UpdateOps, ReplicaOps, CheckOps, std::tuple<DrawWeights>>;

  template <class Own>
  using HeldAs = Listed::HeldAs<Own>;

  Listed::Variant own_;
};

using Ops = std::vector<Op>;

// That of its type, with what is fused into it: "Linear+Gelu", say.
std::string name_of(const Op& op);

}  // namespace ddp

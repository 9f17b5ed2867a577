#pragma once

#include "engine/ops/op.h"

namespace ddp {

// Calls visit() on each Wanted, such as a Tensor, within an operation or a list of them.
template <class Wanted, class Part, class Visit>
void for_each_argument(Part& part, const Visit& visit) {
  const auto enter = [&](auto&... inner) { (for_each_argument<Wanted>(inner, visit), ...); };
  if constexpr (std::is_base_of_v<Tensor, Part>) {
    if constexpr (std::is_base_of_v<Wanted, Part>) {
      if (part) visit(part);
    }
  } else if constexpr (std::is_same_v<Wanted, Part>) {
    visit(part);
  } else if constexpr (std::is_same_v<Part, Op>) {
    std::visit(enter, part);
  } else if constexpr (std::is_same_v<Part, Ops>) {
    for (Op& op : part) enter(op);
  } else if constexpr (requires { part.arguments(); }) {
    std::apply(enter, part.arguments());
  }
}

inline std::vector<Tensor> tensors_of(Op op) {
  std::vector<Tensor> tensors;
  for_each_argument<Tensor>(op, [&](const Tensor& tensor) { tensors.push_back(tensor); });
  return tensors;
}

}  // namespace ddp

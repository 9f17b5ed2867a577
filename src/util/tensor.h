#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace ddp {

// A tensor on the host, in PyTorch's shape and order.
struct Tensor {
  std::vector<int64_t> shape;
  std::vector<float> values;
  bool is_count = false;  // int64 in a file

  bool operator==(const Tensor&) const = default;
};

// By name, as in a state_dict.
using Tensors = std::map<std::string, Tensor>;

inline void put_under(const std::string& prefix, Tensors part, Tensors& all) {
  for (auto& tensor : part) all[prefix + tensor.first] = std::move(tensor.second);
}

// Removes the tensors whose names start with `prefix`, and returns them without it.
inline Tensors take_under(const std::string& prefix, Tensors& all) {
  Tensors part;
  for (auto i = all.lower_bound(prefix); i != all.end() && i->first.starts_with(prefix);) {
    part[i->first.substr(prefix.size())] = std::move(i->second);
    i = all.erase(i);
  }
  return part;
}

// The name of a tensor that holds a NaN or an infinity.
inline std::optional<std::string> first_not_finite(const Tensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (!std::ranges::all_of(tensor.values, [](float x) { return std::isfinite(x); })) return name;
  }
  return std::nullopt;
}

}  // namespace ddp

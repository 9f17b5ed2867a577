#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <map>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace ddp {

// A tensor in PyTorch's shape and order, whose values stay where they are: in a model, a file or a
// formula. They are read a piece at a time, so that saving and loading need no copy of a model.
struct LazyTensor {
  static constexpr int64_t kPiece = 1 << 18;  // values

  std::vector<int64_t> shape;
  std::function<void(int64_t first, std::span<float> values)> read;
  bool is_count = false;  // int64 in a file

  int64_t size() const {
    return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  }

  void for_each_piece(const std::function<void(std::span<const float>)>& visit) const {
    std::vector<float> piece;
    for (int64_t first = 0; first < size(); first += kPiece) {
      piece.resize(std::min(kPiece, size() - first));
      read(first, piece);
      visit(piece);
    }
  }

  std::vector<float> values() const {
    std::vector<float> all(size());
    if (!all.empty()) read(0, all);
    return all;
  }
};

using StateDict = std::map<std::string, LazyTensor>;

inline void put_under(const std::string& prefix, const StateDict& part, StateDict& all) {
  for (const auto& [name, tensor] : part) all[prefix + name] = tensor;
}

// Removes the tensors whose names start with `prefix`, and returns them without it.
inline StateDict take_under(const std::string& prefix, StateDict& all) {
  StateDict part;
  for (auto i = all.lower_bound(prefix); i != all.end() && i->first.starts_with(prefix);) {
    part[i->first.substr(prefix.size())] = std::move(i->second);
    i = all.erase(i);
  }
  return part;
}

// The name of a tensor that holds a NaN or an infinity.
inline std::optional<std::string> first_not_finite(const StateDict& tensors) {
  for (const auto& [name, tensor] : tensors) {
    bool finite = true;
    tensor.for_each_piece([&](std::span<const float> piece) {
      finite = finite && std::ranges::all_of(piece, [](float x) { return std::isfinite(x); });
    });
    if (!finite) return name;
  }
  return std::nullopt;
}

}  // namespace ddp

// Ways to make a tensor of a file's values, when a model wants them in another arrangement.
#pragma once

#include "engine/core/state_dict.h"

namespace ddp {

inline LazyTensor tensor_of_values(std::vector<int64_t> shape, std::vector<float> all) {
  return {std::move(shape), [all = std::move(all)](int64_t first, std::span<float> values) {
            std::copy_n(&all[first], values.size(), values.begin());
          }};
}

// Its values are blocks of `size` each, of which read(block, first, values) gives a part.
template <class Read>
LazyTensor tensor_of_blocks(std::vector<int64_t> shape, int64_t size, const Read& read) {
  return {std::move(shape), [=](int64_t first, std::span<float> values) {
            while (!values.empty()) {
              const auto part = values.first(std::min<size_t>(values.size(), size - first % size));
              read(first / size, first % size, part);
              first += std::ssize(part);
              values = values.subspan(part.size());
            }
          }};
}

}  // namespace ddp

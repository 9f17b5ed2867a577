// Tensors and their files whole in memory, where tests can compare and change them.
#pragma once

#include "engine/core/safetensors.h"

namespace ddp {

struct HostTensor {
  std::vector<int64_t> shape;
  std::vector<float> values;
  bool is_count = false;

  bool operator==(const HostTensor&) const = default;
};

using Tensors = std::map<std::string, HostTensor>;

inline Tensors on_host(const StateDict& lazy) {
  Tensors tensors;
  for (const auto& [name, tensor] : lazy)
    tensors[name] = {tensor.shape, tensor.values(), tensor.is_count};
  return tensors;
}

inline StateDict lazily(const Tensors& tensors) {
  StateDict lazy;
  for (const auto& [name, tensor] : tensors) {
    const auto read = [all = tensor.values](int64_t first, std::span<float> values) {
      std::copy_n(all.begin() + first, values.size(), values.begin());
    };
    lazy[name] = {tensor.shape, read, tensor.is_count};
  }
  return lazy;
}

inline OpenFile as_file(const std::string& bytes) {
  const auto read = [kept = std::make_shared<std::string>(bytes)](uint64_t offset,
                                                                  std::span<char> into) {
    if (kept->copy(into.data(), into.size(), offset) != into.size()) std::abort();
  };
  return {bytes.size(), read};
}

inline std::string encode_safetensors(const TensorFile& file) {
  std::string bytes;
  write_safetensors(file, [&](uint64_t offset, std::string_view part) {
    bytes.replace(offset, part.size(), part);
  });
  return bytes;
}

inline TensorFile decode_safetensors(const std::string& bytes) {
  return read_safetensors(as_file(bytes));
}

}  // namespace ddp

#pragma once

#include <string_view>

#include "util/tensor.h"

namespace ddp {

// A safetensors file of fp32 tensors.
struct TensorFile {
  Tensors tensors;
  std::map<std::string, std::string> metadata;
};

// Adds a checksum of the whole file to the metadata.
std::string encode_safetensors(const TensorFile& file);

// Verifies the checksum where there is one. An error's message continues "cannot load FILE: ".
TensorFile decode_safetensors(std::string_view bytes);

}  // namespace ddp

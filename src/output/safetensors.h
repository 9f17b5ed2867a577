#pragma once

#include <string_view>

#include "util/files.h"
#include "util/tensor.h"

namespace ddp {

// A safetensors file. It is written in fp32, but for counts, and read from fp16 and bf16 too.
struct TensorFile {
  Tensors tensors;
  std::map<std::string, std::string> metadata;
};

// Adds a checksum of the whole file to the metadata.
std::string encode_safetensors(const TensorFile& file);

// Throws, with the command that converts the file, if torch.save wrote these bytes.
void refuse_pickle(std::string_view bytes, const fs::path& path);

// One value of the metadata, unverified. Empty if it cannot be read.
std::string peek_metadata(std::string_view bytes, const std::string& key);

// Verifies the checksum where there is one. An error's message continues "cannot load FILE: ".
TensorFile decode_safetensors(std::string_view bytes);

}  // namespace ddp

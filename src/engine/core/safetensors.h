#pragma once

#include "engine/core/files.h"
#include "engine/core/state_dict.h"

namespace ddp {

using Metadata = std::map<std::string, std::string>;

struct TensorFile {
  StateDict tensors;
  Metadata metadata;
};

// In fp32, but for counts. Adds a checksum of the whole file to the metadata.
void write_safetensors(const TensorFile& file, const WriteAt& write);

bool is_safetensors(const OpenFile& file);

// Unverified, and empty if it cannot be read.
Metadata peek_metadata(const OpenFile& file);

// Verifies the checksum where there is one. An error's message continues "cannot load FILE: ".
TensorFile read_safetensors(const OpenFile& file);

}  // namespace ddp

// Weights in any format that is read here: safetensors, torch.save's, or shards of either.
#pragma once

#include "engine/core/error.h"
#include "engine/core/safetensors.h"

namespace ddp {

// Whether a name from a model's own files stays within its folder.
bool is_plain_file_name(std::string_view name);

// The shards that the file names, if it is an index as transformers writes one; else none.
std::vector<std::string> shards_of(const fs::path& path);

TensorFile read_weights(const fs::path& path);

// For weights that hold one model under each of these prefixes. It continues "cannot load FILE: ".
Error several_copies(std::vector<std::string> prefixes);

}  // namespace ddp

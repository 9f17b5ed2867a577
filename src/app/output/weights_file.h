// Weights in any format that is read here: safetensors, torch.save's, or shards of either.
#pragma once

#include "engine/core/error.h"
#include "engine/core/files.h"
#include "engine/core/safetensors.h"

namespace ddp {

// Whether a name from a model's own files stays within its folder.
bool is_plain_file_name(std::string_view name);

// The shards that the file names, if it is an index as transformers writes one; else none.
std::vector<std::string> shards_of(const fs::path& path);

TensorFile read_weights(const fs::path& path);

// These errors continue "cannot load FILE: ". This is for one model under each of the prefixes.
Error several_copies(std::vector<std::string> prefixes);

// For weights of another framework, where `what` is such as "a GGUF file".
Error foreign_weights(std::string_view what);

// Says what a file is that neither safetensors nor torch.save wrote, and how to convert it.
Error foreign_file(const OpenFile& file, const fs::path& path);

}  // namespace ddp

// Recognises the files that people mistake for weights. Errors continue "cannot load FILE: ".
#pragma once

#include "engine/core/error.h"
#include "engine/core/files.h"

namespace ddp {

// For weights of another framework, where `what` is such as "a GGUF file".
Error foreign_weights(std::string_view what);

// Says what a file is that neither safetensors nor torch.save wrote, and how to convert it.
Error foreign_file(const OpenFile& file, const fs::path& path);

}  // namespace ddp

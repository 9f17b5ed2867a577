// Files of models on Hugging Face's hub, kept where its Python client keeps them and steered by the
// same variables.
#pragma once

#include <vector>

#include "util/files.h"

namespace ddp {

inline bool is_on_hub(std::string_view model) {
  return model.starts_with("hf-hub:") || model.starts_with("hf_hub:");
}

// `model` is hf-hub:OWNER/NAME, perhaps with @REVISION. Returns the first of those files that the
// cache has, and only without one downloads the first that the hub has.
fs::path hub_file(const std::string& model, const std::vector<std::string>& names);

}  // namespace ddp

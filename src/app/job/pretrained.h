// Models as the hub has them: a config.json beside the weights.
#pragma once

#include <optional>

#include "app/settings/settings.h"
#include "engine/core/files.h"

namespace ddp {

struct ModelSource {
  fs::path weights;                               // one file, or the index of its shards
  std::optional<ModelDescription> description{};  // what the config says, if there is one
  Texts warnings{};
};

// `name` is a file, a folder or hf-hub:OWNER/NAME, which is downloaded if need be.
ModelSource find_model(const std::string& name, const Settings& settings);

// Whether this value of --model or --teacher-model is a folder, and no architecture.
bool names_folder(const std::string& model);

// Where --model names a folder, takes its config.json as if that were flags.
void take_model_folder(Settings& settings);

}  // namespace ddp

#pragma once

#include "app/settings/settings.h"

namespace ddp {

// The config.json by which timm loads this model, with its classes and its preprocessing. Empty if
// timm has no such model.
std::string config_for_timm(const ModelDescription& model);

}  // namespace ddp

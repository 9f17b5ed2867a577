// timm's config.json, which transformers also writes for a model of timm's.
#pragma once

#include "app/model_files/json_config.h"

namespace ddp {

ImageConfig describe_timm(const Json& config, const Settings& typed);

}  // namespace ddp

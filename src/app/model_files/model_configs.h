// A config.json of timm or of transformers' ViT and BERT, and a ViT's preprocessor_config.json.
#pragma once

#include "app/model_files/json_config.h"

namespace ddp {

// timm's config.json, which transformers also writes for a model of timm's.
ImageConfig describe_timm(const Json& config, const Settings& typed);

bool is_of_transformers(const Json& config);
bool is_of_bert(const Json& config);

FlagValues sizes_of_transformer(const Json& config);
FlagValues dropouts_of_bert(const Json& config);

// The key, if the config asks for any.
const char* dropout_in(const Json& config);

ImageConfig describe_vit(const Json& config, const Settings& typed);

// `input` is what the model's own config says.
FlagValues describe_preprocessor(const Json& file, const Ints& input, const Settings& typed);

}  // namespace ddp

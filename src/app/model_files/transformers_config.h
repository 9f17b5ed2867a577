// The config.json of transformers' ViT and BERT, and a ViT's preprocessor_config.json.
#pragma once

#include "app/model_files/json_config.h"

namespace ddp {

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

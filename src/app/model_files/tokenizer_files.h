// The files in which transformers saves a BERT's tokenizer.
#pragma once

#include "app/model_files/model_folder.h"

namespace ddp {

// Sets the vocabulary and the tokenizer's type. Whatever else would change the ids is refused, or
// with --tokenizer-type warned of.
void read_tokenizer(ModelFolder& folder, const Options& typed, ModelDescription& description,
                    Texts& warnings);

}  // namespace ddp

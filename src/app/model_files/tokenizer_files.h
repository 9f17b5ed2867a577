// The files in which transformers saves a BERT's tokenizer.
#pragma once

#include "app/model_files/model_folder.h"

namespace ddp {

struct StatedTokenizer {
  std::string vocabulary{};
  std::string type{};  // as --tokenizer-type; empty if the files do not say
  Texts warnings{};
};

// Whatever else would change the ids is refused, or with --tokenizer-type warned of.
StatedTokenizer read_tokenizer(ModelFolder& folder, const Settings& typed);

}  // namespace ddp

// The file beside a .bin and an .idx that tells which tokenizer made their ids.
#pragma once

#include "app/data/text/corpus.h"
#include "app/data/text/wordpiece.h"

namespace ddp {

constexpr const char* kChecksumSuffix = ".vocab-checksum";

std::string checksum_text(const Corpus& corpus, const WordPiece& tokenizer);

// Refuses another tokenizer than the corpus's, unless it only adds tokens at the end. Any will do
// for a corpus without that file. Returns false if the file is left from another corpus.
bool check_vocabulary(const std::string& prefix, const Corpus& corpus, const WordPiece& tokenizer);

}  // namespace ddp

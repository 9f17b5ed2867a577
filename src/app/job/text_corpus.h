// From --data-path to a corpus, which raw text becomes by being tokenized.
#pragma once

#include "app/data/text/corpus.h"
#include "app/data/text/tokenize.h"
#include "app/settings/settings.h"
#include "engine/dist/world.h"

namespace ddp {

// On all ranks together. Raw text is tokenized first, once a node.
Corpus open_corpus(World& world, const Settings& settings, const WordPiece& tokenizer);

// Tokenizes the raw text of --data-path, for files with that prefix. On one rank.
NewCorpus tokenize_text(const Settings& settings, const WordPiece& tokenizer, int threads,
                        const std::string& prefix);

void warn_of_unknown_words(const Corpus& corpus, const WordPiece& tokenizer);

}  // namespace ddp

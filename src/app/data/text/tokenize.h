// From text to Megatron's pair of files, in memory that does not grow with the text.
#pragma once

#include "app/data/text/wordpiece.h"
#include "app/util/nameless_file.h"

namespace ddp {

// In a text file a line is a sentence, and a blank line ends a document. In JSON lines a line is a
// document, with a list of sentences or a string of lines under `json_key`.
struct TextLayout {
  std::string json_key = "text";
  bool splits_sentences = false;  // also within a line, after . ! or ?
};

// The ids of some whole lines.
struct TokenizedLines {
  static constexpr int32_t kEndOfDocument = 0;

  std::vector<int32_t> ids;
  std::vector<int32_t> lengths;  // of the sentences, with kEndOfDocument after a document
};

// Errors name `file`, and count from its line `number`.
TokenizedLines tokenize_lines(std::string_view lines, bool is_json, const TextLayout& layout,
                              const WordPiece& tokenizer, const std::string& file, int64_t number);

struct NewCorpus {
  NamelessFile index, ids;
};

// Makes what is to become PREFIX.idx and PREFIX.bin.
NewCorpus tokenize_files(const std::vector<fs::path>& files, const TextLayout& layout,
                         const WordPiece& tokenizer, int threads, const std::string& prefix);

}  // namespace ddp

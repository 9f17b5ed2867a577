// BERT's tokenizer, by the rules of Google's reference, which Megatron keeps.
#pragma once

#include <memory>
#include <vector>

#include "engine/core/files.h"

namespace ddp {

// Returns a token a line, without the blanks that editors add. An id is a line's number from 0.
std::string read_vocabulary(const fs::path& path);

class WordPiece {
 public:
  static constexpr int kMostTokens = 1 << 20;

  // Unless it is cased, text loses its capitals and accents.
  WordPiece(std::string vocabulary, bool is_cased);

  // Adds the text's ids. Text that spells a special token, such as [SEP], stays text.
  void encode(std::string_view text, std::vector<int32_t>& ids) const;

  int size() const { return static_cast<int>(tokens_.size()); }
  std::string_view token(int id) const { return tokens_[id]; }
  bool has(std::string_view token) const { return slots_[slot_of(token)] != kFree; }
  bool continues_a_word(int id) const { return tokens_[id].starts_with("##"); }

  bool is_cased() const { return is_cased_; }

  // Whether the vocabulary looks like a cased model's.
  bool has_capitals() const { return has("A") || has("The"); }

 private:
  static constexpr int32_t kFree = -1;

  size_t slot_of(std::string_view token) const;
  int32_t special(std::string_view token) const;
  void add_word(std::u32string& word, std::vector<int32_t>& ids) const;
  void add_pieces(std::u32string_view word, std::vector<int32_t>& ids) const;

  std::shared_ptr<const std::string> text_;  // which `tokens_` point into
  std::vector<std::string_view> tokens_;
  // An open-addressing table of ids. std::unordered_map gets slower as it outgrows the caches.
  std::vector<int32_t> slots_;
  bool is_cased_;

 public:
  int32_t pad, unknown, cls, sep, mask;
};

}  // namespace ddp

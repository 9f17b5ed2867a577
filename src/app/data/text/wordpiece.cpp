#include "app/data/text/wordpiece.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <bit>

#include "app/util/strings.h"
#include "app/util/text_file.h"
#include "engine/core/error.h"
#include "engine/core/text.h"

namespace ddp {
namespace {

constexpr size_t kLongestWord = 200;  // characters

bool is_among(char32_t c, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t own = utf8proc_category(static_cast<int32_t>(c));
  return own >= first && own <= last;
}

bool is_white_space(char32_t c) {
  return c == '\t' || c == '\n' || c == '\r' ||
         is_among(c, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_invisible(char32_t c) {
  return c == 0xfffd || is_among(c, UTF8PROC_CATEGORY_CC, UTF8PROC_CATEGORY_CF);
}

bool is_punctuation(char32_t c) {
  return c < 0x80 ? std::ispunct(static_cast<int>(c)) != 0
                  : is_among(c, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PO);
}

bool is_ideograph(char32_t c) {
  const auto within = [c](char32_t first, char32_t last) { return c >= first && c <= last; };
  return within(0x3400, 0x4dbf) || within(0x4e00, 0x9fff) || within(0xf900, 0xfaff) ||
         within(0x20000, 0x2a6df) || within(0x2a700, 0x2ceaf) || within(0x2f800, 0x2fa1f);
}

// Python lowers a Σ to ς after a letter and before none. Marks and apostrophes do not count.
bool is_final_sigma(std::u32string_view word, size_t at) {
  const auto counts = [](char32_t c) {
    return std::u32string_view(U"'.:\u00b7\u0387\u2018\u2019\ufe55\uff07\uff0e\uff1a").find(c) ==
               std::u32string_view::npos &&
           !is_among(c, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_MN) &&
           !is_among(c, UTF8PROC_CATEGORY_LM, UTF8PROC_CATEGORY_LM) &&
           !is_among(c, UTF8PROC_CATEGORY_SK, UTF8PROC_CATEGORY_SK);
  };
  const auto comes_to_a_letter = [&](auto from, const auto& end) {
    from = std::find_if(from, end, counts);
    return from != end && (is_among(*from, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT) ||
                           *from == U'\u00aa' || *from == U'\u00ba');
  };
  const auto* sigma = word.begin() + at;
  return *sigma == U'\u03a3' && comes_to_a_letter(std::reverse_iterator(sigma), word.rend()) &&
         !comes_to_a_letter(sigma + 1, word.end());
}

std::u32string without_capitals_and_accents(std::u32string_view word) {
  std::u32string plain;
  plain.reserve(word.size());
  for (size_t i = 0; i < word.size(); ++i) {
    const int32_t lower =
        is_final_sigma(word, i) ? 0x3c2 : utf8proc_tolower(static_cast<int32_t>(word[i]));
    std::array<int32_t, 8> parts{lower};
    const auto count = lower < 0x80 ? 1
                                    : utf8proc_decompose_char(lower, parts.data(), parts.size(),
                                                              UTF8PROC_DECOMPOSE, nullptr);
    for (const char32_t part : std::span(parts.data(), count)) {
      if (!is_among(part, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_MN)) plain += part;
    }
  }
  return plain;
}

}  // namespace

std::string read_vocabulary(const fs::path& path) {
  const std::string shown = printable(path.string());
  const std::string text = read_text(path, 20'000'000);
  std::string clean;
  int number = 1;
  for (std::string_view rest = text; !rest.empty(); ++number) {
    const std::string_view line = take_line(rest);
    if (!is_utf8(line) || line.find('\0') != std::string::npos)
      throw bad_input("{}:{}: the line is not UTF-8. Save the vocabulary as that.", shown, number);
    clean += std::string(trimmed(line)) + '\n';
  }
  clean.erase(clean.find_last_not_of('\n') + 1);
  clean += '\n';
  try {
    WordPiece(clean, /*is_cased=*/true);
  } catch (const Error& error) {
    throw bad_input("cannot use {}: {}", shown, error.what());
  }
  return clean;
}

WordPiece::WordPiece(std::string vocabulary, bool is_cased)
    : text_(std::make_shared<const std::string>(std::move(vocabulary))), is_cased_(is_cased) {
  for (std::string_view rest = *text_; !rest.empty();) {
    if (size() == kMostTokens)
      throw bad_input("the vocabulary is over the limit of {} tokens. Make a smaller one.",
                      kMostTokens);
    tokens_.push_back(take_line(rest));
  }
  slots_.assign(std::bit_ceil(4 * tokens_.size()), kFree);
  for (int32_t id = 0; id < size(); ++id) slots_[slot_of(tokens_[id])] = id;
  pad = special("[PAD]");
  unknown = special("[UNK]");
  cls = special("[CLS]");
  sep = special("[SEP]");
  mask = special("[MASK]");
}

// The token's slot, or the free one that it would get.
size_t WordPiece::slot_of(std::string_view token) const {
  for (size_t hash = std::hash<std::string_view>()(token);; ++hash) {
    const size_t slot = hash & (slots_.size() - 1);
    if (slots_[slot] == kFree || tokens_[slots_[slot]] == token) return slot;
  }
}

int32_t WordPiece::special(std::string_view token) const {
  if (has(token)) return slots_[slot_of(token)];
  throw bad_input(
      "the vocabulary has no line {}. Name a WordPiece vocab.txt, with one token a line.", token);
}

void WordPiece::encode(std::string_view text, std::vector<int32_t>& ids) const {
  std::u32string word;
  for (size_t at = 0; at < text.size();) {
    int32_t c = 0;
    const auto bytes = utf8proc_iterate(reinterpret_cast<const uint8_t*>(&text[at]),
                                        static_cast<ptrdiff_t>(text.size() - at), &c);
    if (bytes < 0)
      throw bad_input("byte {} is not UTF-8. Save the text as that, and not compressed", at + 1);
    at += bytes;
    const bool is_alone = c >= 0x80 && is_ideograph(c);  // each is a word by itself
    if (is_alone) {
      add_word(word, ids);
      word = static_cast<char32_t>(c);
    }
    if (is_alone || is_white_space(c)) {
      add_word(word, ids);
    } else if (!is_invisible(c)) {
      word += static_cast<char32_t>(c);
    }
  }
  add_word(word, ids);
}

// Leaves the word empty.
void WordPiece::add_word(std::u32string& word, std::vector<int32_t>& ids) const {
  if (!is_cased_) word = without_capitals_and_accents(word);
  for (auto begin = word.begin(); begin != word.end();) {
    const auto end = std::max(std::find_if(begin, word.end(), is_punctuation), begin + 1);
    add_pieces({begin, end}, ids);
    begin = end;
  }
  word.clear();
}

// Takes the longest piece that the vocabulary has, again and again.
void WordPiece::add_pieces(std::u32string_view word, std::vector<int32_t>& ids) const {
  if (word.size() > kLongestWord) return ids.push_back(unknown);
  constexpr std::string_view kMark = "##";
  std::array<uint8_t, kMark.size() + 4 * kLongestWord> bytes;
  size_t size = kMark.size();
  for (const char32_t c : word) size += utf8proc_encode_char(static_cast<int32_t>(c), &bytes[size]);

  const size_t first = ids.size();
  char* const text = reinterpret_cast<char*>(bytes.data());
  for (size_t done = kMark.size(); done < size;) {
    // A later piece's mark takes the place of bytes that are done.
    const size_t start = ids.size() == first ? done : done - kMark.size();
    kMark.copy(text + start, done - start);
    int32_t id = kFree;
    size_t end = size;
    for (; end > done; --end) {
      id = slots_[slot_of({text + start, text + end})];
      if (id != kFree) break;
    }
    if (id == kFree) {
      ids.resize(first);
      return ids.push_back(unknown);
    }
    ids.push_back(id);
    done = end;
  }
}

}  // namespace ddp

#include "engine/core/text.h"

#include <algorithm>
#include <cstring>
#include <sstream>

namespace ddp {
namespace {

// Where the URL in a word goes on after its scheme. curl also takes USER:PASSWORD@HOST without one.
size_t start_of_authority(std::string_view word) {
  if (const size_t scheme = word.find("://"); scheme != std::string_view::npos) return scheme + 3;
  const size_t colon = word.find(':');
  const bool has_password = colon < word.find('/') && word.find('@', colon) < word.find('/');
  if (!has_password || word.substr(0, colon).ends_with("hub")) return std::string_view::npos;
  return word.starts_with("--") ? word.substr(0, colon).find('=') + 1 : 0;
}

// Up to the next blank, but a URL in quotes goes on to the closing one.
size_t length_of_word(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\n";
  const std::string_view word = text.substr(0, text.find_first_of(kBlanks));
  const size_t scheme = word.find("://");
  const bool is_quoted = scheme != std::string_view::npos && word.find('\'') < scheme;
  const size_t end = is_quoted ? text.find_first_of(kBlanks, text.find('\'', scheme)) : word.size();
  return std::clamp<size_t>(end, 1, text.size());
}

std::string word_without_secrets(std::string word) {
  const size_t start = start_of_authority(word);
  if (start == std::string::npos) return word;
  // The last @ counts, since people do not escape their passwords.
  const size_t at = word.rfind('@');
  const bool has_user = at != std::string::npos && at >= start;
  const size_t query = word.find('?', start);
  if (query != std::string::npos) {
    const size_t end = word.find_last_not_of("'\",:]") + 1;
    if (has_user && at > query) return word.replace(start, end - start, "***");
    word.replace(query + 1, end - query - 1, "***");
  }
  return has_user ? word.replace(start, at - start, "***") : word;
}

}  // namespace

std::string without_secrets(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const size_t length = length_of_word(text);
    shown += word_without_secrets(std::string(text.substr(0, length)));
    text.remove_prefix(length);
  }
  return shown;
}

std::string_view trimmed(std::string_view text, std::string_view blanks) {
  text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
  return text.substr(0, text.find_last_not_of(blanks) + 1);
}

std::string word_after(const std::string& text, const std::string& label) {
  std::string word;
  const size_t at = text.find(label);
  if (at != std::string::npos) std::istringstream(text.substr(at + label.size())) >> word;
  return word;
}

bool in_natural_order(const std::string& a, const std::string& b) {
  return strverscmp(a.c_str(), b.c_str()) < 0;
}

}  // namespace ddp

#include "app/data/text/python_json.h"

#include <charconv>

#include "engine/core/error.h"

namespace ddp {
namespace {

constexpr size_t kEscapeSize = 6;  // as \ud83d
constexpr unsigned kFirstHalf = 0xd800, kSecondHalf = 0xdc00;

// Whether the text starts with the escape of that half of a surrogate pair.
bool starts_with_half(std::string_view text, unsigned half) {
  if (!text.starts_with("\\u") || text.size() < kEscapeSize) return false;
  unsigned code = 0;
  std::from_chars(text.data() + 2, text.data() + kEscapeSize, code, 16);
  return (code & 0xfc00) == half;
}

}  // namespace

std::string strict_json(std::string_view line) {
  constexpr int kMostValues = 1'000'000;
  std::string strict(line);
  bool is_quoted = false;
  int values = 0;
  for (size_t at = 0; at < line.size(); ++at) {
    const char c = line[at];
    const std::string_view rest = line.substr(at);
    if (c == '"') {
      is_quoted = !is_quoted;
    } else if (c == '\\') {
      const bool is_first = starts_with_half(rest, kFirstHalf);
      if (is_first && starts_with_half(rest.substr(kEscapeSize), kSecondHalf)) {
        at += kEscapeSize;
      } else if (is_first || starts_with_half(rest, kSecondHalf)) {
        strict.replace(at, kEscapeSize, "\\uffff");
      }
      ++at;
    } else if (!is_quoted) {
      for (const std::string_view name : {"NaN", "Infinity"}) {
        if (rest.starts_with(name)) strict.replace(at, name.size(), name.size(), ' ')[at] = '0';
      }
      values += c == ',' || c == '[' || c == '{' ? 1 : 0;
      if (values > kMostValues)
        throw bad_input("it is over the limit of {} values. Shorten it", kMostValues);
    }
  }
  return strict;
}

}  // namespace ddp

#include "config/toml_syntax.h"

#include <toml++/toml.h>

#include <algorithm>
#include <map>
#include <sstream>

#include "util/error.h"
#include "util/text.h"

namespace ddp {
namespace {

// TOML is Unicode, and a path is any bytes. Where they are not UTF-8, each from 0x80 on stands as a
// character for private use, U+F780 to U+F7FF.
std::string escape_bytes(const std::string& bytes) {
  std::string text;
  for (const uint8_t byte : bytes) {
    if (byte >= 0x80) text += {'\xef', static_cast<char>(0x9c | byte >> 6)};
    text += static_cast<char>(byte < 0x80 ? byte : byte & 0xbf);
  }
  return text;
}

std::string unescape_bytes(std::string text) {
  for (size_t i = 0; i + 2 < text.size(); ++i) {
    if (text.compare(i, 2, "\xef\x9e") != 0 && text.compare(i, 2, "\xef\x9f") != 0) continue;
    text.replace(i, 3, 1, static_cast<char>(text[i + 1] << 6 | (text[i + 2] & 0x3f)));
  }
  return text;
}

std::string in_quotes(const std::string& text) {
  using Flags = toml::format_flags;
  std::ostringstream stream;
  stream << toml::toml_formatter(toml::value(text),
                                 Flags::allow_literal_strings | Flags::allow_unicode_strings);
  return stream.str();
}

// A value may also be bare words, as in `model = mlp` and `hidden = 256,128`. This puts them in
// quotes. Several outside brackets become an array where they cannot be a decimal comma's halves.
// Backslashes that are no escapes of TOML's stay as they are.
std::string with_words_quoted(const std::string& line, bool has_bad_escape) {
  const size_t start = line.substr(0, line.find('#')).find('=') + 1;  // 0 on an array's later lines
  const size_t first = line.find_first_not_of(" \t", start);
  const bool is_array = start == 0 || (first < line.size() && line[first] == '[');
  const std::string gaps = is_array ? " \t\r,[]" : " \t\r,";
  std::string array;
  std::vector<std::string> words;
  size_t at = start;
  while (at < line.size() && line[at] != '#') {
    if (gaps.find(line[at]) != std::string::npos) {
      array += line[at++];
      continue;
    }
    const bool is_quoted = line[at] == '"' || line[at] == '\'';
    const size_t end = line.find_first_of(gaps + '#', is_quoted ? line.find(line[at], at + 1) : at);
    const std::string word = line.substr(at, end - at);
    const bool is_raw = has_bad_escape && word.size() > 1 && word[0] == '"' && word.back() == '"';
    array += words.emplace_back(is_raw      ? in_quotes(word.substr(1, word.size() - 2))
                                : is_quoted ? word
                                            : in_quotes(word));
    at = end;
  }
  const std::string head = line.substr(0, start);
  const std::string comment = line.substr(std::min(at, line.size()));
  if (!is_array && words.empty()) return head + "''" + comment;
  if (is_array || words.size() < 2) return head + array + comment;
  std::string key;
  std::istringstream(line.substr(0, start - 1)) >> key;
  if (!std::set<std::string>{"hidden", "betas", "mirror", "augment"}.contains(key)) {
    throw bad_input("{} takes one value. Put text in quotes, and write 0.5 for 0,5", key);
  }
  return fmt::format("{}[{}]{}", head, fmt::join(words, ","), comment);
}

toml::table parse_lines(std::vector<std::string>& lines, const std::string& file) {
  constexpr int kMostRetries = 1000;     // far more than there are flags
  std::map<size_t, std::string> causes;  // of each line as it was written
  for (int retries = 0;; ++retries) {
    try {
      return toml::parse(fmt::format("{}\n", fmt::join(lines, "\n")));
    } catch (const toml::parse_error& error) {
      const size_t number = std::clamp<size_t>(error.source().begin.line, 1, lines.size());
      std::string& line = lines[number - 1];
      causes.try_emplace(number, error.description());
      std::string quoted;
      try {
        quoted =
            with_words_quoted(line, error.description().find("escape") != std::string_view::npos);
      } catch (const Error& cause) {
        throw bad_input("{}:{}: {}.", file, number, cause.what());
      }
      if (std::exchange(line, quoted) != quoted && retries < kMostRetries) continue;
      throw bad_input("{}:{}: {}. Write key = value in TOML, with the flags' names as keys.", file,
                      number, causes[number]);
    }
  }
}

// As it would be typed after the flag. A bare word keeps its spelling: a folder 1.10 is not 1.1.
std::string value_text(const toml::node& node, const std::vector<std::string>& lines) {
  if (node.is_string()) return unescape_bytes(node.as_string()->get());
  const auto& [begin, end, path] = node.source();
  const std::string word =
      lines[begin.line - 1].substr(begin.column - 1, end.column - begin.column);
  const bool has_base = word.starts_with("0x") || word.starts_with("0o") || word.starts_with("0b");
  return has_base && node.is_integer() ? std::to_string(node.as_integer()->get()) : word;
}

}  // namespace

std::string toml_string(const std::string& bytes) {
  const bool is_plain = is_utf8(bytes) && unescape_bytes(bytes) == bytes;
  return in_quotes(is_plain ? bytes : escape_bytes(bytes));
}

std::vector<ConfigEntry> read_config(const fs::path& path) {
  constexpr size_t kLongestLine = 20'000;
  const OpenFile file = open_file(path);
  if (file.size > 1'000'000)
    throw bad_input("{} is over the limit of 1 MB. Name a config file.", path.string());
  std::string text = file.text(0, file.size);
  if (text.find('\0') != std::string::npos) {
    throw bad_input("{} is not UTF-8 text. Save it as that, with lines of key = value.",
                    path.string());
  }
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  std::vector<std::string> lines;
  std::istringstream stream(text + '\n');
  for (std::string line; std::getline(stream, line);) {
    lines.push_back(is_utf8(line) ? line : escape_bytes(line));
    if (line.size() > kLongestLine) {
      throw bad_input("{}:{}: the line is over the limit of {} bytes. Shorten it.", path.string(),
                      lines.size(), kLongestLine);
    }
  }

  std::multimap<size_t, ConfigEntry> by_line;
  for (const auto& [key, node] : parse_lines(lines, path.string())) {
    const size_t line = node.source().begin.line;
    ConfigEntry entry{fmt::format("{}:{}", path.string(), line), std::string(key.str()), {}};
    const auto add = [&](const toml::node& value) {
      if (!value.is_value()) {
        throw bad_input(
            "{}: {} is a table or a nested array. Use the flags' names as keys, without tables.",
            entry.place, entry.key);
      }
      entry.values.push_back(value_text(value, lines));
    };
    if (node.is_array()) {
      std::for_each(node.as_array()->begin(), node.as_array()->end(), add);
    } else {
      add(node);
    }
    by_line.emplace(line, entry);
  }
  std::vector<ConfigEntry> entries;
  for (const auto& numbered : by_line) entries.push_back(numbered.second);
  return entries;
}

}  // namespace ddp

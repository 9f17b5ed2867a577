#include "app/settings/toml_syntax.h"

#include <toml++/toml.h>

#include <algorithm>
#include <map>
#include <regex>
#include <sstream>

#include "app/util/strings.h"
#include "app/util/text_file.h"
#include "engine/core/error.h"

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

// Removes what comes before the first of these characters, looking from `start` on.
std::string_view take_until(std::string_view& text, std::string_view ends, size_t start = 0) {
  const std::string_view taken = text.substr(0, text.find_first_of(ends, start));
  text.remove_prefix(taken.size());
  return taken;
}

// Removes a bare word or a string, and returns it as TOML. A bare word keeps its spelling, so a
// folder 1.10 is not 1.1. So does a string whose backslashes are no escapes, as in "C:\data".
std::string take_value(std::string_view& text, std::string_view ends) {
  if (text[0] != '"' && text[0] != '\'') {
    const std::string word(take_until(text, ends));
    const bool has_base = word.starts_with('0') && word.find_first_of("xob") == 1 &&
                          word.size() < 100 &&
                          std::regex_match(word, std::regex("0x[_0-9a-fA-F]+|0o[_0-7]+|0b[_01]+"));
    return has_base ? word : in_quotes(word);
  }
  const bool spans_lines = text.starts_with(std::string(3, text[0]));
  const std::string_view quote = text.substr(0, spans_lines ? 3 : 1);
  const size_t limit =
      std::min(spans_lines ? text.size() : text.find_first_of("\r\n"), text.size());
  bool is_raw = false;
  size_t at = quote.size();
  for (; at < limit && !text.substr(at).starts_with(quote); ++at) {
    if (quote[0] != '"' || text[at] != '\\' || at + 1 == limit) continue;
    ++at;  // to what the backslash escapes
    is_raw |= std::string_view("btnfruU\"\\").find(text[at]) == std::string::npos;
  }
  const std::string word(take_until(text, ends, at));
  return is_raw && !spans_lines && word.back() == '"' ? in_quotes(word.substr(1, word.size() - 2))
                                                      : word;
}

// Removes what follows a key's equals sign, and returns it as TOML on as many lines.
std::string take_values(std::string_view& text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  const bool has_brackets = text.starts_with('[');
  const std::string_view ends = has_brackets ? " \t\r\n,#[]" : " \t\r\n,#";
  std::string quoted;
  Texts values;
  for (int depth = 0; !text.empty() && (depth > 0 || (text[0] != '\n' && text[0] != '#'));) {
    if (text[0] == '#') {
      quoted += take_until(text, "\n");
    } else if (ends.find(text[0]) == std::string::npos) {
      values.push_back(take_value(text, ends));
      quoted += values.back();
    } else {
      depth += static_cast<int>(text[0] == '[') - static_cast<int>(text[0] == ']');
      quoted += text[0];
      text.remove_prefix(1);
    }
  }
  if (has_brackets || values.size() == 1) return quoted;
  return values.empty() ? "''" : fmt::format("[{}]", fmt::join(values, ","));
}

// Adds the quotes and brackets that `model = mlp` and `hidden = 256,128` lack.
std::string strict_toml(std::string_view text) {
  std::string strict;
  while (!text.empty()) {
    strict += take_until(text, "=#\n");
    if (text.starts_with('=')) {
      text.remove_prefix(1);
      strict += '=' + take_values(text);
    }
    strict += fmt::format("{}\n", take_line(text));
  }
  return strict;
}

toml::table parse_config_file(const fs::path& path) {
  constexpr size_t kLongestLine = 20'000;
  const std::string saved = read_text(path, 1'000'000);
  if (saved.find('\0') != std::string::npos) {
    throw bad_input("{} is not UTF-8 text. Save it as that, with lines of key = value.",
                    path.string());
  }
  std::string text;
  int number = 1;
  for (std::string_view rest = saved; !rest.empty(); ++number) {
    const std::string line(take_line(rest));
    if (line.size() > kLongestLine) {
      throw bad_input("{}:{}: the line is over the limit of {} bytes. Shorten it.", path.string(),
                      number, kLongestLine);
    }
    text += (is_utf8(line) ? line : escape_bytes(line)) + '\n';
  }
  try {
    return toml::parse(strict_toml(text));
  } catch (const toml::parse_error& error) {
    throw bad_input("{}:{}: {}. Write key = value in TOML, with the flags' names as keys.",
                    path.string(), error.source().begin.line, error.description());
  }
}

}  // namespace

std::string toml_string(const std::string& bytes) {
  const bool is_plain = is_utf8(bytes) && unescape_bytes(bytes) == bytes;
  return in_quotes(is_plain ? bytes : escape_bytes(bytes));
}

std::vector<ConfigEntry> read_config(const fs::path& path) {
  std::multimap<size_t, ConfigEntry> by_line;
  for (const auto& [key, node] : parse_config_file(path)) {
    const size_t line = node.source().begin.line;
    ConfigEntry entry{fmt::format("{}:{}", path.string(), line), std::string(key.str()), {}};
    const auto add = [&](const toml::node& value) {
      if (!value.is_value()) {
        throw bad_input(
            "{}: {} is a table or a nested array. Use the flags' names as keys, without tables.",
            entry.place, entry.key);
      }
      entry.values.push_back(value.is_string() ? unescape_bytes(value.as_string()->get())
                                               : std::to_string(value.value_or(int64_t{})));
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

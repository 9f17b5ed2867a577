#pragma once

#include <nlohmann/json.hpp>

#include "engine/core/error.h"

namespace ddp {

// For JSON from a user's file. The library copies and prints values by recursion, so deep nesting
// is refused as it is read. That error's message continues "cannot use FILE: ".
inline nlohmann::json parse_json(std::string_view text) {
  constexpr int kDeepest = 64;
  int depth = 0;
  bool is_quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') is_quoted = !is_quoted;
    if (is_quoted) continue;
    if (c == ']' || c == '}') --depth;
    if (c == '[' || c == '{') ++depth;
    if (depth > kDeepest) throw bad_input("it is nested over the limit of {} levels", kDeepest);
  }
  return nlohmann::json::parse(text);
}

}  // namespace ddp

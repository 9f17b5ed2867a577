#pragma once

#include <fmt/format.h>

#include <cstdio>
#include <string>

namespace ddp {

// One write a line, flushed, so that ranks sharing a log do not mix their lines.
inline void print_line(std::FILE* stream, const std::string& line) {
  std::fputs((line + '\n').c_str(), stream);
  std::fflush(stream);
}

// Start-up, progress and warnings go to stderr; stdout holds results alone.
template <class... Args>
void note(fmt::format_string<Args...> format, Args&&... args) {
  print_line(stderr, fmt::format(format, std::forward<Args>(args)...));
}

inline std::string count_of(long long count, const std::string& noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace ddp

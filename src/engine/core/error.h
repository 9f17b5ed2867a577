#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

#include "engine/core/advice.h"

namespace ddp {

// The process's exit status.
enum class Status { done = 0, failed = 1, bad_input = 2, stopped = 75 };

// The message is for the user: it gives the cause and the fix.
class Error : public std::runtime_error {
 public:
  Error(Status status, const std::string& message) : runtime_error(message), status(status) {}

  // The same error with `advice` after it, in plain words until a Wording is applied. Where a
  // program may reword all of a message, the error's own text is empty.
  template <class... Values>
  Error with(Advice given, const Values&... values) const {
    return with_texts(given, {fmt::to_string(values)...});
  }

  Status status;
  std::string advice;  // the plain format of the advice that ends the message, if any does

 private:
  friend class Wording;
  Error with_texts(Advice given, std::vector<std::string> values) const;

  size_t advice_start_ = std::string::npos;  // npos once the message is final
  std::vector<std::string> values_;
};

// A program's own words for some of the engine's advice. The rest stays plain. Only these formats
// are interpreted, never a message or a value, so a file's name cannot pass for one.
class Wording {
 public:
  Wording() = default;
  Wording(std::initializer_list<std::pair<Advice, std::string>> formats);

  template <class... Values>
  std::string say(Advice advice, const Values&... values) const {
    return say_texts(advice, {fmt::to_string(values)...});
  }

  // Makes the message final. Whoever prints an error, sends it or quotes it does this first.
  Error apply(const Error& error) const;

 private:
  friend class Error;
  std::string say_texts(Advice advice, const std::vector<std::string>& values) const;

  std::map<std::string_view, std::string> formats_;
};

template <class... Args>
Error bad_input(fmt::format_string<Args...> format, Args&&... args) {
  return {Status::bad_input, fmt::format(format, std::forward<Args>(args)...)};
}

template <class... Args>
Error failure(fmt::format_string<Args...> format, Args&&... args) {
  return {Status::failed, fmt::format(format, std::forward<Args>(args)...)};
}

Error as_error(const std::exception& exception);

inline std::string errno_text() { return std::generic_category().message(errno); }

}  // namespace ddp

#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <stdexcept>
#include <string>
#include <system_error>

namespace ddp {

// The process's exit status.
enum class Status { done = 0, failed = 1, bad_input = 2, stopped = 75 };

// The message is for the user: it gives the cause and the fix.
struct Error : std::runtime_error {
  Error(Status status, const std::string& message) : runtime_error(message), status(status) {}
  Status status;
};

template <class... Args>
Error bad_input(fmt::format_string<Args...> format, Args&&... args) {
  return {Status::bad_input, fmt::format(format, std::forward<Args>(args)...)};
}

template <class... Args>
Error failure(fmt::format_string<Args...> format, Args&&... args) {
  return {Status::failed, fmt::format(format, std::forward<Args>(args)...)};
}

// A command that knows what else would help adds that to an error which ends in one of these.
constexpr std::string_view kLowerBatchSize = "Lower --batch_size.";
constexpr std::string_view kAskForMemory = "Give the job more memory.";

inline Error as_error(const std::exception& exception) {
  if (const auto* error = dynamic_cast<const Error*>(&exception)) return *error;
  if (dynamic_cast<const std::bad_alloc*>(&exception) != nullptr) {
    return failure("out of memory. {}", kAskForMemory);
  }
  return {Status::failed, exception.what()};
}

inline std::string errno_text() { return std::generic_category().message(errno); }

}  // namespace ddp

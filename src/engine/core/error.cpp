#include "engine/core/error.h"

#include <fmt/args.h>

namespace ddp {

Error Error::with_texts(Advice given, std::vector<std::string> values) const {
  std::string cause = what();
  if (!cause.empty()) cause += ' ';
  Error error(status, cause + Wording().say_texts(given, values));
  error.advice = given.plain;
  error.advice_start_ = cause.size();
  error.values_ = std::move(values);
  return error;
}

Wording::Wording(std::initializer_list<std::pair<Advice, std::string>> formats) {
  for (const auto& [advice, format] : formats) formats_[advice.plain] = format;
}

std::string Wording::say_texts(Advice advice, const std::vector<std::string>& values) const {
  fmt::dynamic_format_arg_store<fmt::format_context> arguments;
  for (const std::string& value : values) arguments.push_back(value);
  const auto own = formats_.find(advice.plain);
  return fmt::vformat(own != formats_.end() ? own->second : advice.plain, arguments);
}

Error Wording::apply(const Error& error) const {
  if (error.advice_start_ == std::string::npos) return error;
  const std::string cause = std::string(error.what()).substr(0, error.advice_start_);
  Error worded(error.status, cause + say_texts({error.advice}, error.values_));
  worded.advice = error.advice;
  return worded;
}

Error as_error(const std::exception& exception) {
  if (const auto* error = dynamic_cast<const Error*>(&exception)) return *error;
  if (dynamic_cast<const std::bad_alloc*>(&exception) != nullptr) {
    return failure("out of memory.").with(advice::kMoreMemory);
  }
  return {Status::failed, exception.what()};
}

}  // namespace ddp

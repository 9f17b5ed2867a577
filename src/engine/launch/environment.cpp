#include "engine/launch/environment.h"

#include <unistd.h>

#include <charconv>

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "engine/launch/slurm.h"
#include "engine/launch/socket.h"

namespace ddp {

Environment current_environment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view pair = *entry;
    const size_t equals = pair.find('=');
    if (equals != std::string_view::npos) {
      environment.emplace(pair.substr(0, equals), pair.substr(equals + 1));
    }
  }
  const std::optional<int64_t> socket = integer_of(environment, "PMI_FD");
  if (socket && !is_connected(static_cast<int>(*socket))) environment["PMI_FD"] = "closed";
  if (has_stale_step(environment)) environment["SLURM_STEP_ID"] = "stale";
  return environment;
}

std::string text_of(const Environment& environment, const std::string& name) {
  const auto found = environment.find(name);
  return found == environment.end() ? "" : found->second;
}

std::string assignment(const Environment& environment, const std::string& name) {
  return name + "=" + text_of(environment, name);
}

bool is_set(const Environment& environment, const std::string& name) {
  return !text_of(environment, name).empty();
}

std::optional<int64_t> integer_of(const Environment& environment, const std::string& name) {
  const std::string text(trimmed(text_of(environment, name)));
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

int number_of(const Environment& environment, const std::string& name, int lowest, int highest) {
  const std::optional<int64_t> value = integer_of(environment, name);
  if (value && *value >= lowest && *value <= highest) return static_cast<int>(*value);
  const std::string text = text_of(environment, name);
  throw bad_input("{} is {}, where a number from {} to {} belongs.", name,
                  text.empty() ? "not set" : "'" + text + "'", lowest, highest)
      .with(advice::kFixVariable);
}

}  // namespace ddp

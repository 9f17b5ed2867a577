#include "config/toml.h"

#include <algorithm>

#include "build_info.h"
#include "config/table.h"
#include "util/error.h"
#include "util/log.h"

namespace ddp {
namespace {

// Gives the flag the entry's values, unless the command line has. Returns the flag.
std::string apply_entry(const ConfigEntry& entry, Options& options) {
  const auto& [place, key, values] = entry;
  std::string flag = "--" + key;
  std::ranges::replace(flag, '_', '-');
  for (const Setting& setting : flags_of(options)) {
    const bool is_alias = std::ranges::count(setting.aliases(), flag) > 0;
    if ((flag != setting.flag() && !is_alias) || flag == "--config") continue;
    const bool repeats = std::holds_alternative<Texts*>(setting.value);
    const bool is_list = repeats || setting.is(kList) ||
                         std::holds_alternative<Ints*>(setting.value) ||
                         std::holds_alternative<Doubles*>(setting.value);
    // No image has two channels, so these are the halves of a decimal comma.
    const bool is_halved = values.size() == 2 && (flag == "--mean" || flag == "--std");
    if ((values.size() != 1 && !is_list) || is_halved) {
      throw bad_input("{} takes one value{}. Put text in quotes, and write 0.5 for 0,5", key,
                      is_halved ? ", or three" : "");
    }
    const std::string joined = fmt::format("{}", fmt::join(values, ","));
    if (setting.is_switch() && joined != "true" && joined != "false") {
      throw bad_input("{} is '{}'. Write true or false", key, joined);
    }
    if (options.given.contains(setting.flag())) return setting.flag();
    for (const std::string& value : repeats ? values : Texts{joined}) setting.set(value);
    return setting.flag();
  }
  throw bad_input("{} is no flag that a file can give. See ddp_mnist --help-all", key);
}

std::string toml_value(const Setting& setting) {
  const auto print = []<class T>(const T* field) {
    if constexpr (std::is_same_v<T, Text>) return toml_string(*field);
    if constexpr (std::is_same_v<T, uint64_t>) {
      if (*field > INT64_MAX) return toml_string(std::to_string(*field));  // where TOML's end
    }
    return fmt::format("{}", *field);
  };
  return std::visit(print, setting.value);
}

}  // namespace

void apply_config(Options& options) {
  constexpr size_t kMostListed = 20;
  std::set<std::string> seen;
  Texts mistakes;
  for (const ConfigEntry& entry : read_config(options.config)) {
    try {
      const std::string flag = apply_entry(entry, options);
      if (!seen.insert(flag).second) throw bad_input("{} is there twice. Keep one", flag.substr(2));
    } catch (const Error& error) {
      mistakes.push_back(fmt::format("{}: {}.", entry.place, error.what()));
      if (mistakes.size() == kMostListed) break;
    }
  }
  if (!mistakes.empty()) throw bad_input("{}", fmt::join(mistakes, "\n"));
  options.given.merge(seen);
}

std::string config_text(Options options, int ranks) {
  options.data_dir = fs::absolute(options.data_dir).string();
  options.given.insert({"--data-dir", "--init", "--vocab-file"});
  std::string text = fmt::format("# A run of ddp_mnist {} on {}. Repeat it with --config.\n",
                                 kVersion, count_of(ranks, "rank"));
  for (const Setting& setting : flags_of(options)) {
    const bool is_wanted = setting.part != Setting::run ||
                           (setting.is(kRepeated) && options.given.contains(setting.flag()));
    if (!is_wanted || !setting.has_value()) continue;
    text += fmt::format("{} = {}\n", setting.flag().substr(2), toml_value(setting));
  }
  return text;
}

}  // namespace ddp

#include "app/settings/toml.h"

#include <libdeflate.h>

#include <algorithm>

#include "app/settings/table.h"
#include "build_info.h"
#include "engine/core/error.h"
#include "engine/core/log.h"
#include "engine/core/text.h"

namespace ddp {
namespace {

constexpr std::string_view kRecipeTitle = "# A run of ddp_mnist ";
constexpr std::string_view kChecksumLine = "# The run may rewrite this file unless it is edited: ";
constexpr const char* kDerivedKey = "derived";

std::string with_checksum(const std::string& text) {
  return fmt::format("{}{}{:08x}\n", text, kChecksumLine,
                     libdeflate_crc32(0, text.data(), text.size()));
}

// How the list of derived values names one. A value that is edited no longer matches it.
std::string key_and_value(const std::string& key, const Texts& values) {
  return fmt::format("{}={}", key, fmt::join(values, ","));
}

// Empty unless a run wrote that file.
std::string title_of_recipe(const fs::path& path) {
  const OpenFile file = open_file(path);
  const std::string start = file.text(0, std::min<uint64_t>(file.size, 1000));
  return start.substr(std::min(start.find(kRecipeTitle), start.size()), 100);
}

// Recipes until 0.4.0 had no list of derived values, and their hold-out went by position.
void complete_old_recipe(std::vector<ConfigEntry>& entries, const fs::path& path,
                         const std::string& title) {
  std::map<std::string, std::string> values;
  for (const ConfigEntry& entry : entries)
    values[entry.key] = fmt::format("{}", fmt::join(entry.values, ","));
  if (title.empty() || values.contains(kDerivedKey)) return;
  if (!values.contains("hold-out")) entries.push_back({path, "hold-out", {"position"}});
  const auto number = [](const std::string& text) { return std::atof(text.c_str()); };
  const double usual_batch = number(values["batch-size"]) * number(word_after(title, " on "));
  entries.push_back({path, kDerivedKey, {"hold-out=position"}});
  if (number(values["global-batch-size"]) == usual_batch)
    entries.back().values.push_back("global-batch-size=" + values["global-batch-size"]);
}

// Whether the command line has changed anything from which the run derived that value. Deriving it
// again from the same gives the same, but for the global batch, which also depends on the ranks,
// and for the hold-out of an old run.
bool is_source_overridden(const ConfigEntry& entry, const Settings& typed) {
  if (entry.key == "global-batch-size") return typed.is_given(Flag::batch_size);
  if (entry.key == "hold-out" && entry.values == Texts{"position"})
    return typed.is_given(Flag::init) || typed.is_given(Flag::checkpoint);
  return std::ranges::any_of(all_flags(), [&](const Setting& setting) {
    const bool decides = setting.part != Setting::run || setting.is(kDecides);
    return decides && typed.is_given(setting.key);
  });
}

// Gives the flag the entry's values, unless the command line has. Returns its row.
const Setting& apply_entry(const ConfigEntry& entry, Origin origin, Settings& settings) {
  const auto& [place, key, values] = entry;
  std::string flag = "--" + key;
  std::ranges::replace(flag, '_', '-');
  for (const Setting& setting : all_flags()) {
    const bool is_alias = std::ranges::count(setting.aliases(), flag) > 0;
    if ((flag != setting.flag() && !is_alias) || flag == "--config") continue;
    const bool repeats = setting.holds<Texts>();
    const bool is_list =
        repeats || setting.is(kList) || setting.holds<Ints>() || setting.holds<Doubles>();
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
    if (settings.origin(setting.key) == Origin::command_line) return setting;
    for (const std::string& value : repeats ? values : Texts{joined}) setting.set(settings, value);
    settings.origins[setting.key] = origin;
    return setting;
  }
  throw bad_input("{} is no flag that a file can give. See ddp_mnist --help-all", key);
}

std::string toml_value(const Setting& setting, const Settings& settings) {
  return setting.visit(settings, []<class T>(const T& value) {
    if constexpr (std::is_same_v<T, Text>) return toml_string(value);
    if constexpr (std::is_same_v<T, uint64_t>) {
      if (value > INT64_MAX) return toml_string(std::to_string(value));  // TOML's are signed
    }
    return fmt::format("{}", value);
  });
}

}  // namespace

Request with_config(const Request& typed) {
  constexpr size_t kMostListed = 20;
  std::vector<ConfigEntry> entries = read_config(typed.config);
  const auto lists_derived = [](const ConfigEntry& entry) { return entry.key == kDerivedKey; };
  const std::string title = title_of_recipe(typed.config);
  complete_old_recipe(entries, typed.config, title);
  Request request = typed;
  request.repeats_own_data =
      !title.empty() && std::ranges::count(entries, "dataset", &ConfigEntry::key) == 0;
  const auto list = std::ranges::find_if(entries, lists_derived);
  const Texts derived = list != entries.end() ? list->values : Texts();

  std::set<Flag> seen;
  Texts mistakes;
  for (const ConfigEntry& entry : entries) {
    const bool is_derived = std::ranges::count(derived, key_and_value(entry.key, entry.values)) > 0;
    if (lists_derived(entry) || (is_derived && is_source_overridden(entry, typed))) continue;
    try {
      const Setting& setting =
          apply_entry(entry, is_derived ? Origin::derived_before : Origin::config, request);
      if (seen.contains(setting.key))
        throw bad_input("{} is there twice. Keep one", setting.flag().substr(2));
      seen.insert(setting.key);
    } catch (const Error& error) {
      mistakes.push_back(fmt::format("{}: {}.", entry.place, error.what()));
      if (mistakes.size() == kMostListed) break;
    }
  }
  if (!mistakes.empty()) throw bad_input("{}", fmt::join(mistakes, "\n"));
  return request;
}

bool is_unedited_recipe(const std::string& text) {
  const size_t last_line = text.rfind(kChecksumLine);
  return last_line != std::string::npos && with_checksum(text.substr(0, last_line)) == text;
}

std::string config_text(const Settings& settings, const std::set<std::string>& derived, int ranks) {
  std::string text = fmt::format("{}{} on {}. Repeat it with --config.\n", kRecipeTitle, kVersion,
                                 count_of(ranks, "rank"));
  const std::set<Flag> inputs{Flag::data_dir, Flag::init, Flag::vocab_file};
  Texts derived_values;
  for (const Setting& setting : all_flags()) {
    const bool is_wanted = setting.part != Setting::run || inputs.contains(setting.key) ||
                           (setting.is(kRepeated) && settings.is_given(setting.key));
    if (!is_wanted || !setting.has_value(settings)) continue;
    const std::string key = setting.flag().substr(2);
    text += fmt::format("{} = {}\n", key,
                        setting.key == Flag::data_dir ? toml_string(fs::absolute(settings.data_dir))
                                                      : toml_value(setting, settings));
    if (derived.contains(setting.flag()))
      derived_values.push_back(toml_string(key_and_value(key, {setting.text(settings)})));
  }
  return with_checksum(
      fmt::format("{}\n# The run worked these out. They are worked out again when a flag changes "
                  "their source.\n"
                  "{} = [{}]\n",
                  text, kDerivedKey, fmt::join(derived_values, ", ")));
}

}  // namespace ddp

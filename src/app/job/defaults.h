// What several steps do to settings.
#pragma once

#include "app/settings/table.h"

namespace ddp {

// Sets those that the user has not given. The values are written as on the command line.
inline void take_defaults(Settings& settings, const std::map<std::string, std::string>& by_flag) {
  for (const Setting& setting : all_flags()) {
    const auto found = by_flag.find(setting.flag());
    if (found != by_flag.end() && !settings.is_given(setting.key))
      setting.set(settings, found->second);
  }
}

// Empties the sizes that only other models take.
inline void drop_idle_settings(ModelDescription& description) {
  Settings settings{description};
  for (const Setting& setting : all_flags()) {
    if (!only_for(setting.flag(), description.model).empty())
      setting.visit(settings, []<class T>(T& value) { value = T(); });
  }
  description = settings.description;
}

}  // namespace ddp

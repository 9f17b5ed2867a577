// The TOML files of --config, whose keys are the flags' names.
#pragma once

#include "settings.h"
#include "util/files.h"

namespace ddp {

struct ConfigEntry {
  std::string place;  // FILE:LINE
  std::string key;
  Texts values;  // one, or an array's
};

// In the file's order.
std::vector<ConfigEntry> read_config(const fs::path& path);

// Takes from the file options.config what is not given yet.
void apply_config(Options& options);

// The file that repeats a run, from any folder and into a new one.
std::string config_text(Options options, int ranks);

}  // namespace ddp

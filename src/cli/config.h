// The TOML files of --config, whose keys are the flags' names.
#pragma once

#include "cli/options.h"
#include "output/formats.h"
#include "util/files.h"

namespace ddp {

struct Setting {
  std::string place;  // FILE:LINE
  std::string key;
  std::vector<std::string> values;  // one, or an array's
};

// In the file's order.
std::vector<Setting> read_config(const fs::path& path);

// The file that repeats a run, from any folder and into a new one.
std::string config_text(const Options& options, const RunRecord& record, int ranks);

}  // namespace ddp

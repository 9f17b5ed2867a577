// Between the text of a TOML file and its keys and values.
#pragma once

#include "app/settings/settings.h"
#include "engine/core/files.h"

namespace ddp {

struct ConfigEntry {
  std::string place;  // FILE:LINE
  std::string key;
  Texts values;  // one, or an array's
};

// In the file's order.
std::vector<ConfigEntry> read_config(const fs::path& path);

// Any bytes, as a string that read_config() gives back.
std::string toml_string(const std::string& bytes);

}  // namespace ddp

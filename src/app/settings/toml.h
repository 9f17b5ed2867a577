// The TOML files of --config, whose keys are the flags' names.
#pragma once

#include "app/settings/toml_syntax.h"

namespace ddp {

// Takes from the file options.config what is not given yet.
void apply_config(Options& options);

// The file that repeats a run, from any folder and into a new one.
std::string config_text(Options options, int ranks);

// The flags whose values a new run would work out from its other flags, its data and its files.
std::set<std::string> derived_flags(Options options);

// Whether that text is as a run wrote it, by a checksum that recipes until 0.4.0 lack.
bool is_unedited_recipe(const std::string& text);

}  // namespace ddp

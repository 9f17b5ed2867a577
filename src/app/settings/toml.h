// The TOML files of --config, whose keys are the flags' names.
#pragma once

#include "app/settings/toml_syntax.h"

namespace ddp {

// The request with what its --config gives and its command line does not.
Request with_config(const Request& typed);

// The file that repeats a run, from any folder and into a new one. `derived` has the flags whose
// values the run worked out.
std::string config_text(const Settings& settings, const std::set<std::string>& derived, int ranks);

// Whether that text is as a run wrote it, by a checksum that recipes until 0.4.0 lack.
bool is_unedited_recipe(const std::string& text);

}  // namespace ddp

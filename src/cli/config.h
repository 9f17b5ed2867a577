// The TOML files of --config, whose keys are the flags' names.
#pragma once

#include "cli/options.h"
#include "output/formats.h"
#include "util/files.h"

namespace ddp {

// One `key = value`, on one line and without comments.
struct Statement {
  std::string place;  // FILE:LINE
  std::string text;
};

std::vector<Statement> read_statements(const fs::path& path);

// The file that repeats a run, from any folder and into a new one.
std::string config_text(const Options& options, const RunRecord& record, int ranks);

}  // namespace ddp

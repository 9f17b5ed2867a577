#pragma once

#include <string_view>

#include "data/dataset.h"
#include "util/files.h"

namespace ddp {

// Reads a pair of IDX files of bytes. Their first bytes tell whether they are gzipped.
Dataset read_idx(const fs::path& images, const fs::path& labels);

// What servers and proxies send in place of a file.
bool is_web_page(std::string_view bytes);

}  // namespace ddp

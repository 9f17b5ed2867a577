#pragma once

#include "data/dataset.h"
#include "util/files.h"

namespace ddp {

// Reads a pair of IDX files, of any element type. Their first bytes tell whether they are gzipped.
Dataset read_idx(const fs::path& images, const fs::path& labels);

}  // namespace ddp

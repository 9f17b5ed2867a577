#pragma once

#include "data/dataset.h"
#include "util/files.h"

namespace ddp {

// Tables with a row for each image: its label, and its grey pixels row by row. `test` may be empty.
Splits read_csv(const fs::path& train, const fs::path& test, const ReadOptions& options);

}  // namespace ddp

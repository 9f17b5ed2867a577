#pragma once

#include "data/data_files.h"

namespace ddp {

// Reads the files, and makes of them a training set and a test set of one size and scale.
Splits read_splits(const DataFiles& files, const ReadOptions& options);

}  // namespace ddp

#pragma once

#include "app/data/formats/format.h"

namespace ddp {

// Reads the samples, and makes of them a training set and a test set of one size and scale.
Splits read_splits(const Match& match, const ReadOptions& options, bool is_users_own);

}  // namespace ddp

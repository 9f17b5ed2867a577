#pragma once

#include "app/data/formats/format.h"

namespace ddp {

// Makes of the match's samples a training set and a test set of one size and scale.
Splits read_splits(const Match& match, Contents contents, const ReadOptions& options,
                   bool is_users_own);

}  // namespace ddp

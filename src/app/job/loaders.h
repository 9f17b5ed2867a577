// Chooses how a data set reaches the backend. All ranks make these calls together.
#pragma once

#include "app/output/formats.h"
#include "app/tasks/stream_loader.h"
#include "engine/train/replica.h"

namespace ddp {

// For an evaluation.
StreamPlan stream_plan(const Replica& replica, const Options& options);

// Of the training set. Refuses a --val-split that would leave a part empty.
Partition split_for_validation(const Splits& data, const Recipe& recipe);

Loaders make_loaders(const Replica& replica, const Splits& data, Partition parts,
                     const RunRecord& record, const Options& options);

std::unique_ptr<Loader> make_test_loader(const Replica& replica, const Dataset& data,
                                         const Options& options);

}  // namespace ddp

// Chooses how a data set reaches the backend. All ranks make these calls together.
#pragma once

#include "tasks/task.h"
#include "train/plan.h"
#include "train/replica.h"

namespace ddp {

Loaders make_loaders(const Replica& replica, const Splits& data, const Run& run,
                     const Options& options);

std::unique_ptr<Loader> make_test_loader(const Replica& replica, const Dataset& data,
                                         const Options& options);

}  // namespace ddp

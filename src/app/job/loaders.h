// Chooses how a data set reaches the backend. All ranks make these calls together.
#pragma once

#include "app/job/job.h"

namespace ddp {

// For a run.
Loaders make_loaders(const Replica& replica, const Job& job);

// For eval and predict; or for a run on text, its corpus's test part, which is null if it is empty.
std::unique_ptr<Loader> make_test_loader(const Replica& replica, const Job& job);

}  // namespace ddp

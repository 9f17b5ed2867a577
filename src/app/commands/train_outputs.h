// Keeps a run from writing over files that are not its own. Rank 0 calls these.
#pragma once

#include "app/commands/train.h"

namespace ddp {

// Refuses a --trace, or a file of the workload, that would replace another. Returns the run's
// folder, or null for a trial.
OutputFolder* claim_outputs(const Options& options, RunStart& start, const Workload& work);

// Saves the workload's files beside the final model.
void save_files(OutputFolder& folder, const Workload& work, bool may_overwrite);

}  // namespace ddp

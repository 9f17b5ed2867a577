// Keeps a run from writing over files that are not its own. Rank 0 calls these.
#pragma once

#include "app/job/job.h"

namespace ddp {

// Refuses a --trace, or a file beside the model, that would replace another. Returns the run's
// folder, or null for a trial.
OutputFolder* claim_outputs(const Job& job);

// Saves the files that transformers wants beside the final model of text.
void save_files(OutputFolder& folder, const Job& job);

}  // namespace ddp

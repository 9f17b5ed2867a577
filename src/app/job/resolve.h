#pragma once

#include "app/job/job.h"

namespace ddp {

// From the flags, the model's files, the data and a checkpoint to the job. All ranks call it, and
// fail together. It may download, but it makes no file of a run.
Job resolve(World& world, const Request& request);

// The same for `check`, which also reports on what a job that fails has found out so far.
void resolve_in_place(World& world, Job& job);

}  // namespace ddp

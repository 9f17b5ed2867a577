#pragma once

#include "app/job/job.h"

namespace ddp {

// From the flags, the model's files, the data and a checkpoint to the job. All ranks call it, and
// fail together. It may download, but it makes no file of a run.
Job resolve(World& world, const Request& request);

// The first step alone, which adds the config.json of a --model FOLDER to the request.
Settings given_settings(World& world, const Request& request);

}  // namespace ddp

// No flag is ignored in silence. All commands take all flags, and warn of those that do nothing.
#pragma once

#include "app/job/job.h"

namespace ddp {

// On rank 0. The ranks and the device matter only to a run.
void warn_of_idle_flags(const Job& job, int ranks = 1, bool is_on_gpu = false);

}  // namespace ddp

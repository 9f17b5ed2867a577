#pragma once

#include "app/job/job.h"

namespace ddp {

// Gives the model the weights of --init or --checkpoint, whose file it then closes, or else random
// ones. A run that resumes gets its weights later, from its checkpoint. All ranks call it together.
void load_first_weights(const Job& job, const Replica& replica);

}  // namespace ddp

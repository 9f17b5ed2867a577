#pragma once

#include "engine/train/replica.h"
#include "engine/train/task.h"

namespace ddp {

// The global batch at the state's position as the model is about to get it, in PyTorch's shapes.
// All ranks call this together.
StateDict dump_batch(const Replica& replica, const Task& task, const Samples& samples,
                     const StepState* state, int global_batch_size);

}  // namespace ddp

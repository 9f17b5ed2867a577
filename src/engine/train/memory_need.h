#pragma once

#include "engine/dist/world.h"
#include "engine/nn/model.h"
#include "engine/train/config.h"

namespace ddp {

// Refuses a model on the CPU, with micro-batches of that size, that the job's memory cannot hold
// beside what it holds already. All ranks call it, before they allocate any of that.
void require_memory_for(World& world, Backend& backend, const StepConfig& config,
                        const Forward& forward, int micro_batch);

}  // namespace ddp

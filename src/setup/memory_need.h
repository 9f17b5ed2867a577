#pragma once

#include "cli/options.h"
#include "dist/world.h"

namespace ddp {

// Refuses a model on the CPU, with micro-batches of `rows`, that the job's memory cannot hold
// beside what it holds already. All ranks call it, before they allocate any of that.
void require_memory_for(World& world, const Options& options, const ModelSpec& spec, int rows);

}  // namespace ddp

#pragma once

#include "cli/options.h"
#include "dist/world.h"

namespace ddp {

// Runs train, eval, download or check on this rank.
void run_command(World& world, const Options& options);

}  // namespace ddp

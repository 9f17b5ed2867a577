#pragma once

#include "dist/stop.h"
#include "dist/world.h"
#include "settings.h"

namespace ddp {

// Runs train, eval, predict, download or check on this rank.
void run_command(World& world, const Options& options, TimeLimit time_limit);

}  // namespace ddp

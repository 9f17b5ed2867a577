#pragma once

#include "cli/options.h"

namespace ddp {

// Runs train, eval or download on this rank.
void run_command(World& world, const Options& options);

}  // namespace ddp

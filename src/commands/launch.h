#pragma once

#include "dist/node_plan.h"

namespace ddp {

// The `launch` command: starts this node's ranks, passes signals on to them, and returns the status
// of the first that fails, as a shell would give it.
int launch_ranks(Options options, const Environment& environment);

}  // namespace ddp

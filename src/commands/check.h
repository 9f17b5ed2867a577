#pragma once

#include "dist/world.h"
#include "settings.h"

namespace ddp {

// The `check` command: is this cluster set up right? It tries all that it can before it fails.
void check_cluster(World& world, const Options& options);

}  // namespace ddp

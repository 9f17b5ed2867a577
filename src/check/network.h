// Times the network, and verifies what crosses it. All ranks call these, and get the same results.
#pragma once

#include "check/findings.h"
#include "dist/communicator.h"
#include "dist/world.h"
#include "ops/backend.h"

namespace ddp {

// Each rank to the next, one link at a time.
std::vector<LinkSpeed> measure_ring(World& world);

// From one float up to 64 MiB, or to a size that takes long.
std::vector<AllReduceSpeed> measure_all_reduce(World& world, Backend& backend,
                                               Communicator& communicator);

}  // namespace ddp

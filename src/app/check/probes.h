// The measurements of `ddp_mnist check`.
#pragma once

#include <set>

#include "app/check/findings.h"
#include "app/tasks/classification.h"
#include "engine/dist/world.h"

namespace ddp {

constexpr int kTrialBatch = 64;

// Rounding alone stays well below this.
constexpr double kTrialTolerance = 1e-5;

Classification trial_task();

struct TrialStep {
  double difference;  // the largest gap to the weights that the plain CPU backend gets
  double seconds;
};

// A training step on made-up data, which every rank takes by itself.
TrialStep take_trial_step(Backend& backend, Model& model);

// These three time the network, and verify what crosses it. All ranks call them, and get the same
// results. The first goes from each rank to the next, one link at a time.
std::vector<LinkSpeed> measure_ring(World& world);

LinkSpeed measure_link(World& world, int from, int to, size_t floats = 1 << 20);

// From one float up to 64 MiB, or to a size that takes long.
std::vector<AllReduceSpeed> measure_all_reduce(World& world, Backend& backend,
                                               Communicator& communicator);

// The NCCL_ variables in force: the environment's, then the user's file's, then /etc/nccl.conf's.
Environment nccl_settings(const Environment& environment);

// NCCL names its transports only in its log. This catches it, unless the user has asked for it.
Descriptor catch_nccl_log(const Environment& settings);

// Such as "NET/IB" and "P2P/CUMEM".
std::set<std::string> nccl_transports(const Descriptor& log);

}  // namespace ddp

#pragma once

#include <vector>

#include "engine/launch/environment.h"

namespace ddp {

// The flags of `launch`. What is left as it is here comes from the scheduler.
struct LaunchFlags {
  int nproc_per_node = 1;
  int nnodes = 0;
  int node_rank = -1;
  std::string master_addr{};
  int master_port = 0;
};

// What `ddp_mnist launch` tells the ranks that it starts.
struct NodePlan {
  std::vector<Environment> ranks;  // this node's, each with all its variables
  std::string warning;
};

// `unique` tells this launch from others on the same host.
NodePlan plan_node(LaunchFlags flags, Environment environment, const std::string& unique);

}  // namespace ddp

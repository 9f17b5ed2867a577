// What `ddp_mnist launch` tells the ranks that it starts.
#pragma once

#include <vector>

#include "dist/environment.h"

namespace ddp {

struct LaunchOptions {
  int ranks_per_node = 1;  // 0: one for each GPU
  int nodes = 0;           // 0, -1 and "" are left to SLURM, or to the defaults
  int node_rank = -1;
  std::string master_addr{};
  int master_port = 0;
  std::vector<std::string> flags{};  // for the ranks
};

struct NodePlan {
  std::vector<Environment> ranks;  // this node's, each with all its variables
  std::string warning;
};

// `unique` tells this launch from others on the same host.
NodePlan plan_node(const LaunchOptions& options, Environment environment,
                   const std::string& unique);

}  // namespace ddp

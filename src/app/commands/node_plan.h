#pragma once

#include <vector>

#include "app/settings/settings.h"
#include "engine/launch/environment.h"

namespace ddp {

// What `ddp_mnist launch` tells the ranks that it starts.
struct NodePlan {
  std::vector<Environment> ranks;  // this node's, each with all its variables
  std::string warning;
};

// `unique` tells this launch from others on the same host.
NodePlan plan_node(Options options, Environment environment, const std::string& unique);

}  // namespace ddp

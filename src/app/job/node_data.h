#pragma once

#include "app/data/dataset.h"
#include "engine/dist/world.h"

namespace ddp {

// The ranks of this node that give the same `source`, in order. All ranks call this together.
std::vector<int> ranks_sharing(World& world, const std::string& source);

// The ranks of a node that give the same `source` get one copy of the data: the first of them calls
// `load`, and the others map its memory. All ranks call this together.
Splits load_once_a_node(World& world, const std::string& source,
                        const std::function<Splits()>& load);

}  // namespace ddp

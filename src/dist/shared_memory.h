#pragma once

#include <cstddef>
#include <memory>

namespace ddp {

class World;

// Zeroed memory that every rank can reach; null unless there are several, all on one node. All
// ranks call it together. MPI has windows for this, but spins for long in making them where ranks
// outnumber cores.
std::shared_ptr<void> share_memory(World& world, size_t bytes);

}  // namespace ddp

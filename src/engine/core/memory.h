#pragma once

#include <vector>

#include "engine/core/files.h"

namespace ddp {

// The folders of this process's control group and of those above it, in either version. A limit may
// be set on any of them.
std::vector<fs::path> control_groups(const std::string& controller, const fs::path& root = "/");

// The value of an environment variable; 0 if it is not set.
double number_in_variable(const char* name);

// In bytes: the least of the host's memory, the cgroup's limit and SLURM's. It holds for a node's
// ranks together.
double node_memory_limit();

// `ulimit -v`, in bytes.
double address_limit();

// Of this process, in bytes.
struct MemoryUse {
  double own = 0;     // resident
  double shared = 0;  // resident, and the same pages as the node's other ranks have
  double addresses = 0;
};
MemoryUse memory_use();

}  // namespace ddp

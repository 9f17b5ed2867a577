#pragma once

#include <vector>

#include "engine/core/files.h"

namespace ddp {

// The folders of this process's control group and of those above it, in either version. A limit may
// be set on any of them.
std::vector<fs::path> control_groups(const std::string& controller, const fs::path& root = "/");

// 0 if it is not set.
double number_in_variable(const char* name);

// In bytes. The first is the least of the host's memory, the cgroup's limit and SLURM's, and holds
// for a node's ranks together. The second is `ulimit -v`, and the third is the lesser of the two.
double node_memory_limit();
double address_limit();
double memory_limit();

// Of this process, in bytes.
struct MemoryUse {
  double own = 0;     // resident
  double shared = 0;  // resident, and the same pages as the node's other ranks have
  double addresses = 0;
};
MemoryUse memory_use();

// Refuses, before anything is allocated, a file whose content would take more than half of that.
void require_memory(double bytes, const fs::path& file);

// Zeroed memory for a data set. Only the pages that are touched are allocated.
std::shared_ptr<char> allocate_pages(size_t size);

}  // namespace ddp

#pragma once

#include "util/files.h"

namespace ddp {

// In bytes: the least of the host's memory, the cgroup's limit, SLURM's, and `ulimit -v`.
double memory_limit();

// Refuses, before anything is allocated, a file whose content would take more than half of that.
void require_memory(double bytes, const fs::path& file);

// Zeroed memory for a data set. Only the pages that are touched take room.
std::shared_ptr<char> allocate_pages(size_t size);

}  // namespace ddp

#pragma once

#include "engine/core/files.h"

namespace ddp {

// In bytes: the lesser of the node's limit and `ulimit -v`.
double memory_limit();

// Refuses, before anything is allocated, a file whose content would take more than half of that.
void require_memory(double bytes, const fs::path& file);

// Zeroed memory for a data set. Only the pages that are touched are allocated.
std::shared_ptr<char> allocate_pages(size_t size);

}  // namespace ddp

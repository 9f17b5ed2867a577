#include "app/util/data_memory.h"

#include <sys/mman.h>

#include "engine/core/error.h"
#include "engine/core/memory.h"

namespace ddp {

double memory_limit() { return std::min(node_memory_limit(), address_limit()); }

void require_memory(double bytes, const fs::path& file) {
  if (bytes < 0x1p20 || bytes <= memory_limit() / 2) return;
  throw bad_input(
      "{} would take {:.0f} MB, and data may have half of this job's {:.0f} MB. Ask for more "
      "memory, or use fewer or smaller images.",
      file.string(), bytes / 1e6, memory_limit() / 1e6);
}

// Shuffled batches read all over the data set, and huge pages spare them most TLB misses.
std::shared_ptr<char> allocate_pages(size_t size) {
  ++size;  // mmap refuses 0
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  madvise(pages, size, MADV_HUGEPAGE);
  return {static_cast<char*>(pages), [size](char* first) { munmap(first, size); }};
}

}  // namespace ddp

#include "util/memory.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cmath>
#include <fstream>
#include <utility>

#include "util/error.h"

namespace ddp {
namespace {

double number_in_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::strtod(value, nullptr) : 0;
}

// A limit may be set on any group above the process's own. Each line is "id:controllers:path".
double cgroup_limit() {
  double least = INFINITY;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool old = line.find(":memory:") != std::string::npos;
    if (!old && !line.starts_with("0::")) continue;
    fs::path group = line.substr(line.find(':', line.find(':') + 1) + 1);
    for (fs::path last; group != last; last = std::exchange(group, group.parent_path())) {
      std::ifstream file(old ? "/sys/fs/cgroup/memory" + group.string() + "/memory.limit_in_bytes"
                             : "/sys/fs/cgroup" + group.string() + "/memory.max");
      if (double bytes = 0; file >> bytes) least = std::min(least, bytes);
    }
  }
  return least;
}

}  // namespace

double node_memory_limit() {
  double least = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  for (const double limit : {cgroup_limit(), 0x1p20 * number_in_variable("SLURM_MEM_PER_NODE"),
                             0x1p20 * number_in_variable("SLURM_MEM_PER_CPU") *
                                 number_in_variable("SLURM_CPUS_ON_NODE")}) {
    if (limit > 0) least = std::min(least, limit);
  }
  return least;
}

double address_limit() {
  rlimit addresses{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_AS, &addresses);
  return static_cast<double>(addresses.rlim_cur);
}

double memory_limit() { return std::min(node_memory_limit(), address_limit()); }

MemoryUse memory_use() {
  MemoryUse use;
  std::ifstream status("/proc/self/status");
  for (std::string key; status >> key;) {
    if (key == "RssAnon:") status >> use.own;
    if (key == "RssShmem:") status >> use.shared;
    if (key == "VmSize:") status >> use.addresses;
  }
  return {1024 * use.own, 1024 * use.shared, 1024 * use.addresses};
}

void require_memory(double bytes, const fs::path& file) {
  if (bytes < 0x1p20 || bytes <= memory_limit() / 2) return;
  throw bad_input(
      "{} would take {:.0f} MB, and data may have half of this job's {:.0f} MB. Ask for more "
      "memory, or use fewer or smaller images.",
      file.string(), bytes / 1e6, memory_limit() / 1e6);
}

// Shuffled batches read all over the data set, and huge pages spare them most TLB misses.
std::shared_ptr<char> allocate_pages(size_t size) {
  void* pages = mmap(nullptr, ++size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  madvise(pages, size, MADV_HUGEPAGE);
  return {static_cast<char*>(pages), [size](char* first) { munmap(first, size); }};
}

}  // namespace ddp

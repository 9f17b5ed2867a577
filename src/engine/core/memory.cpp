#include "engine/core/memory.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>

#include "engine/core/error.h"
#include "engine/core/text.h"

namespace ddp {

double number_in_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::strtod(value, nullptr) : 0;
}

std::vector<fs::path> control_groups(const std::string& controller, const fs::path& root) {
  std::vector<fs::path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, names, path; std::getline(groups, id, ':') &&
                                    std::getline(groups, names, ':') &&
                                    std::getline(groups, path);) {
    if (!names.empty() && ("," + names + ",").find("," + controller + ",") == std::string::npos)
      continue;
    // From the top, where a container finds its own group, whatever the host calls that.
    folders.push_back(root / "sys/fs/cgroup" / (names.empty() ? "" : controller));
    for (const fs::path& part : fs::path(path).relative_path())
      folders.push_back(folders.back() / part);
  }
  return folders;
}

double node_memory_limit() {
  double least = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  for (const fs::path& group : control_groups("memory")) {
    for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
      if (double limit = 0; std::ifstream(group / name) >> limit) least = std::min(least, limit);
    }
  }
  for (const double limit : {0x1p20 * number_in_variable("SLURM_MEM_PER_NODE"),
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
  const auto bytes = [status = read_proc("self/status")](const char* label) {
    return 1024 * std::strtod(word_after(status, label).c_str(), nullptr);
  };
  return {bytes("RssAnon:"), bytes("RssShmem:"), bytes("VmSize:")};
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

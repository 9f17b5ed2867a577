#include "engine/core/memory.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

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

MemoryUse memory_use() {
  const auto bytes = [status = read_proc("self/status")](const char* label) {
    return 1024 * std::strtod(word_after(status, label).c_str(), nullptr);
  };
  return {bytes("RssAnon:"), bytes("RssShmem:"), bytes("VmSize:")};
}

}  // namespace ddp

#include "dist/cores.h"

#include <omp.h>
#include <sched.h>

#include <algorithm>
#include <fstream>
#include <sstream>

#include "dist/host.h"

namespace ddp {
namespace {

// A core goes by the number of its first hardware thread.
std::set<int> allowed_cores() {
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  sched_getaffinity(0, sizeof allowed, &allowed);
  std::set<int> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    std::ifstream siblings(
        fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu));
    int first = 0;
    cores.insert(siblings >> first ? first : cpu);
  }
  return cores;
}

namespace fs = std::filesystem;

// Without a quota, version 2 says "max" and version 1 says -1.
double quota_of(const fs::path& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : 0;
}

}  // namespace

double cpu_quota(const fs::path& root) {
  double least = 0;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos)
      continue;
    // Up to the top, where a container finds its own group, whatever the host calls that.
    const fs::path top = root / "sys/fs/cgroup" / (controllers.empty() ? "" : "cpu");
    for (fs::path group = fs::path(path).relative_path();; group = group.parent_path()) {
      const double quota = quota_of(top / group);
      if (quota > 0 && (least == 0 || quota < least)) least = quota;
      if (group.empty()) break;
    }
  }
  return least;
}

void unpin_main_thread() {
  cpu_set_t all{};
  for (int place = 0; place < omp_get_num_places(); ++place) {
    std::vector<int> cpus(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, cpus.data());
    for (const int cpu : cpus) CPU_SET(cpu, &all);
  }
  if (CPU_COUNT(&all) > 0) sched_setaffinity(0, sizeof all, &all);
}

std::string allowed_cpus() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "Cpus_allowed_list:") continue;
  return status >> word ? word : "unknown";
}

int share_of_cores(const std::vector<Placement>& ranks, int rank) {
  const Placement& own = ranks[rank];
  double share = 1e-6;  // three thirds make a whole
  for (const int core : own.cores) {
    share += 1.0 / static_cast<double>(std::ranges::count_if(ranks, [&](const Placement& other) {
               return other.host == own.host && other.cores.contains(core);
             }));
  }
  return std::max(1, static_cast<int>(share));
}

int usable_cores(World& world) {
  std::vector<Placement> ranks;
  for (const std::string& text :
       world.gather(fmt::format("{}\n{}", host_name(), fmt::join(allowed_cores(), " ")))) {
    std::istringstream words(text);
    Placement& placement = ranks.emplace_back();
    std::getline(words, placement.host);
    for (int core = 0; words >> core;) placement.cores.insert(core);
  }
  double cores = share_of_cores(ranks, world.rank());

  const auto neighbours = std::ranges::count(ranks, host_name(), &Placement::host);
  std::vector<double> limits{cpu_quota() / static_cast<double>(neighbours)};
  for (const char* name : {"SLURM_CPUS_PER_TASK", "OMP_NUM_THREADS"}) {
    if (const char* value = std::getenv(name)) limits.push_back(std::strtod(value, nullptr));
  }
  for (const double limit : limits) {
    if (limit > 0) cores = std::min(cores, limit);
  }
  return std::max(1, static_cast<int>(cores));
}

}  // namespace ddp

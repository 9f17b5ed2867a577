#include "engine/dist/cores.h"

#include <omp.h>
#include <sched.h>

#include <algorithm>
#include <fstream>
#include <sstream>

#include "engine/core/memory.h"
#include "engine/core/text.h"
#include "engine/launch/host.h"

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

}  // namespace

double cpu_quota(const fs::path& root) {
  double least = 0;
  for (const fs::path& group : control_groups("cpu", root)) {
    // Without a quota, version 2 says "max" and version 1 says -1.
    double quota = 0;
    double period = 0;
    if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
      std::ifstream(group / "cpu.cfs_quota_us") >> quota;
      std::ifstream(group / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0 && (least == 0 || quota / period < least)) least = quota / period;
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
  const std::string list = word_after(read_proc("self/status"), "Cpus_allowed_list:");
  return list.empty() ? "unknown" : list;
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
  for (const double limit :
       {cpu_quota() / static_cast<double>(neighbours), number_in_variable("SLURM_CPUS_PER_TASK"),
        number_in_variable("OMP_NUM_THREADS")}) {
    if (limit > 0) cores = std::min(cores, limit);
  }
  return std::max(1, static_cast<int>(cores));
}

}  // namespace ddp

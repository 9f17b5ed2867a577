#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "engine/dist/world.h"

namespace ddp {

// Where a rank may run. A core's hardware threads count as one.
struct Placement {
  std::string host;
  std::set<int> cores;
};

// Under OMP_PROC_BIND or OMP_PLACES, OpenMP pins the main thread to one core as it loads. That
// would pass for the rank's only core, and every rank that it launches would inherit it.
void unpin_main_thread();

// This rank's fair share of its cores, at least 1: a core that n ranks may use counts for 1 / n.
int share_of_cores(const std::vector<Placement>& ranks, int rank);

// In cores: the tightest quota of this process's control group and those above it, in either
// version. 0 where there is none.
double cpu_quota(const std::filesystem::path& root = "/");

// That share, within the container's CPU quota, SLURM_CPUS_PER_TASK and OMP_NUM_THREADS.
int usable_cores(World& world);

// The hardware threads that this process may run on, as "0-3,8".
std::string allowed_cpus();

}  // namespace ddp

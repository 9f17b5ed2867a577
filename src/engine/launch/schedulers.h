// The schedulers and launchers other than SLURM, torchrun and MPI's own, by the variables that they
// set.
#pragma once

#include <optional>

#include "engine/launch/environment.h"

namespace ddp {

// A process that one of them started, and that is or may be one of several.
struct SchedulerTask {
  std::string scheduler;
  std::string evidence;  // the variables that show it, for messages
  int rank = 0;
  int size = 0;            // 0 where it does not tell
  std::string first_host;  // rank 0's, or empty
  std::string job{};
  bool serves_mpi = false;  // some MPI library finds its peers through it
};

// MASTER_ADDR and WORLD_SIZE stand in for what it does not tell.
std::optional<SchedulerTask> scheduled_task(const Environment& environment);

// The variable that shows a batch job of several hosts, as "NHOSTS=2". Empty if none does.
std::string several_hosts(const Environment& environment);

}  // namespace ddp

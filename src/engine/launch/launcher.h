#pragma once

#include <vector>

#include "engine/core/error.h"
#include "engine/launch/environment.h"

namespace ddp {

// This process's place in the job, as its launcher's variables tell it.
struct Launch {
  enum Kind {
    alone,
    mpi,         // the launcher tells MPI where its peers are: mpiexec, srun --mpi=pmi2
    rendezvous,  // it does not, so the ranks find each other themselves
  };
  Kind kind = alone;
  std::string launcher = "none";  // one of launcher_names(), or the scheduler
  int rank = 0;
  int size = 1;  // 0 where only MPI knows

  // For a rendezvous:
  std::string job{};  // tells this job's ranks from another's
  std::string rendezvous_host{};
  bool on_rendezvous_host = false;  // if false, the host's addresses decide
  bool may_serve = false;           // it is local rank 0
  int free_port = 0;                // one that the launcher leaves to the ranks
  bool offers_pmix = false;
  std::string node{};                          // SLURM's name for this host
  std::map<std::string, int> tasks_of_node{};  // where SLURM tells

  // Where the launcher joins the ranks:
  std::string other_host{};  // of the job, where SLURM tells

  // For start-up to print:
  bool within_srun = false;  // another launcher, inside a step
  std::vector<std::string> warnings{};
};

// The choices of detect_launch().
std::vector<std::string> launcher_names();

// With "auto", the innermost launcher wins. `wording` is for the warnings.
Launch detect_launch(const Environment& environment, const std::string& launcher = "auto",
                     const Wording& wording = {});

// Whether it is rank 0, or cannot tell.
bool is_first_process(const Environment& environment);

}  // namespace ddp

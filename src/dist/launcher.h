#pragma once

#include <map>
#include <string>

namespace ddp {

using Environment = std::map<std::string, std::string>;

Environment current_environment();

// Who this process is, by its launcher's account.
struct Launch {
  enum Kind {
    alone,
    mpi,   // the launcher tells MPI where its peers are: mpiexec, srun --mpi=pmi2
    srun,  // it does not, so the ranks meet by themselves
  };
  Kind kind = alone;
  int rank = 0;
  int size = 1;  // 0 where only MPI knows

  // For srun:
  std::string job;           // tells this job's ranks from another's
  std::string meeting_host;  // the step's first node
  bool on_meeting_host = false;
  bool serves = false;  // local rank 0 on the meeting host
  bool offers_pmix = false;

  std::string warning;
};

Launch detect_launch(const Environment& environment);

// The first name in a SLURM node list such as "gpu[01-03,07],login".
std::string first_host(const std::string& node_list);

}  // namespace ddp

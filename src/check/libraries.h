// What MPI and NCCL tell about themselves.
#pragma once

#include <set>

#include "dist/environment.h"
#include "util/descriptor.h"

namespace ddp {

// From mpi_library(): such as "MPICH 4.0.2", and "ch4:ucx" or nothing.
std::string mpi_version(const std::string& library);
std::string mpi_device(const std::string& library);

// The NCCL_ variables in force: the environment's, then the user's file's, then /etc/nccl.conf's.
Environment nccl_settings(const Environment& environment);

// NCCL names its transports only in its log. This catches the log, unless the user has asked for
// it.
class NcclLog {
 public:
  explicit NcclLog(const Environment& settings);

  // Such as "NET/IB" and "P2P/CUMEM".
  std::set<std::string> transports() const;

 private:
  Descriptor file_;
};

}  // namespace ddp

#pragma once

#include "engine/launch/rendezvous.h"

namespace ddp {

// A rank that is frozen cannot end itself, and srun would hold the job's nodes for it. So a child
// process sleeps on the rank's heartbeat connections, and kills the rank if that outlives a peer's
// hang-up. A job that is suspended as a whole hangs up nothing.
class Sentinel {
 public:
  explicit Sentinel(const Rendezvous& rendezvous);
  Sentinel(const Sentinel&) = delete;
  Sentinel& operator=(const Sentinel&) = delete;
  ~Sentinel();

 private:
  pid_t child_;
};

}  // namespace ddp

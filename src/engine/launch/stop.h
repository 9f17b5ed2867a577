// The two ways to ask a run to save and stop: a signal, and the end of its time.
#pragma once

#include <cmath>
#include <csignal>

#include "engine/core/error.h"
#include "engine/core/stopwatch.h"
#include "engine/launch/environment.h"

namespace ddp {

// They are blocked from the process's start, so one that comes stays pending for whoever looks. No
// handler is needed, and the one that MPI_Init installs for SIGUSR1 never runs.
sigset_t stop_signals();

// The one that is pending, or 0.
int pending_stop_signal();

std::string signal_name(int signal);

// Before training there is nothing to save, and a signal may end the process at any point. It waits
// these seconds, in which the ranks may finish the rendezvous and can then all stop.
constexpr double kSignalPatience = 1;

// Tells when a stop signal has been pending for that long.
class EarlySignal {
 public:
  bool is_due();

 private:
  Stopwatch since_none_;
};

Error stopped_early();

// The time counts from its construction.
class TimeLimit {
 public:
  TimeLimit() = default;

  // The earlier of `seconds` and the end of the SLURM job.
  TimeLimit(double seconds, const Environment& environment);

  // Whether it is time to stop, if it takes `work` seconds to reach the next check and save.
  bool is_near(double work) const;

  double spent() const { return spent_.seconds(); }

 private:
  double seconds_ = INFINITY;
  Stopwatch spent_;
};

}  // namespace ddp

// What any program on the engine does as it starts and ends.
#pragma once

#include "engine/dist/world.h"
#include "engine/launch/stop.h"

namespace ddp {

struct ProcessConfig {
  std::string launcher = "auto";    // see detect_launch()
  RendezvousOptions rendezvous{};   // the token comes from DDP_MNIST_TOKEN
  double time_limit = INFINITY;     // seconds
  bool names_lone_launcher = true;  // whether even a single rank prints its launcher

  // An error in the command line. Even that is reported from within the world: a rank that left by
  // itself could get rank 0 killed by the launcher before it has said why.
  std::optional<Error> usage_error{};

  // The exit status where the ranks cannot be joined, if not the error's own.
  std::optional<Status> status_without_world{};
};

// Joins this process to the other ranks of its launcher, and runs `work`. Reports any error, and
// returns the exit status. If the other ranks will never answer, it ends the process instead.
int run_rank(const ProcessConfig& config, const std::function<void(World&, TimeLimit)>& work);

// Prints an error that only this rank knows of, and returns the exit status.
int report_error(const Error& error, const Launch& launch = {});

}  // namespace ddp

#pragma once

#include <string>

#include "dist/stop.h"

namespace ddp {

// How a run goes about its work; the Recipe has what it learns.
struct TrainOptions {
  bool reference = false;
  double bucket_mb = 25;
  int64_t checkpoint_every = 0;  // steps; 0: after each epoch only
  int64_t log_every = 0;         // steps; 0: never
  int64_t eval_every = 0;
  TimeLimit time_limit;
  std::string trace;  // a file
  bool no_sync = false;
  std::string command;  // as the user typed it

  size_t bucket_floats() const {
    return static_cast<size_t>(bucket_mb * (1 << 20) / sizeof(float));
  }
};

}  // namespace ddp

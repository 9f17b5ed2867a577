#pragma once

#include <algorithm>
#include <chrono>

namespace ddp {

using Seconds = std::chrono::duration<double>;

class Stopwatch {
 public:
  double seconds() const { return Seconds(std::chrono::steady_clock::now() - start_).count(); }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// The time for which this process has run, in laps well under a second. A longer lap means that it
// was suspended, as a whole job may be, and its peers are not to blame for that.
class RunningTime {
 public:
  double lap() {
    const double seconds = stopwatch_.seconds();
    stopwatch_ = {};
    return std::min(seconds, 0.5);
  }

 private:
  Stopwatch stopwatch_;
};

}  // namespace ddp

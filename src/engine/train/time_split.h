#pragma once

#include <fmt/format.h>

#include <array>
#include <string>
#include <utility>

#include "engine/core/stopwatch.h"

namespace ddp {

// Where a process's time goes. Each moment counts for one activity.
class TimeSplit {
 public:
  enum Activity { start_up, training, waiting_for_data, evaluating, saving, kActivities };
  static constexpr std::array kNames{"start-up", "training", "waiting for data", "evaluating",
                                     "saving"};

  explicit TimeSplit(double start_up_so_far) : seconds_{start_up_so_far} {}

  // Returns the one that ends.
  Activity turn_to(Activity next) {
    seconds_ = seconds();
    since_turn_ = {};
    return std::exchange(current_, next);
  }

  // Counts its lifetime for another activity.
  class Interlude {
   public:
    Interlude(TimeSplit& split, Activity own) : split_(split), resumed_(split.turn_to(own)) {}
    Interlude(const Interlude&) = delete;
    Interlude& operator=(const Interlude&) = delete;
    ~Interlude() { split_.turn_to(resumed_); }

   private:
    TimeSplit& split_;
    Activity resumed_;
  };

  std::array<double, kActivities> seconds() const {
    std::array all = seconds_;
    all[current_] += since_turn_.seconds();
    return all;
  }

  std::string line() const {
    std::string parts;
    double total = 0;
    for (size_t i = 0; const double own : seconds()) {
      parts += fmt::format("{} {} {:.2f}", i == 0 ? ':' : ',', kNames[i], own);
      total += own;
      ++i;
    }
    return fmt::format("time: {:.2f} seconds{}", total, parts);
  }

 private:
  std::array<double, kActivities> seconds_;
  Activity current_ = start_up;
  Stopwatch since_turn_;
};

}  // namespace ddp

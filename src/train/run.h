#pragma once

#include "output/formats.h"
#include "train/plan.h"

namespace ddp {

// What a run is, what it plans, and where it stands. It is the same on every rank.
struct Run {
  RunRecord record;
  RunPlan plan;
  RunProgress progress{};  // its state is the host's copy, up to date between bursts

  int64_t step() const { return progress.state.step; }
  int64_t steps_left() const { return plan.schedule.total_steps - step(); }
  int samples_left() const { return plan.epoch_samples - progress.state.position; }
  bool is_due(int64_t period) const { return period != 0 && step() % period == 0; }

  bool epoch_goes_on() const { return samples_left() > 0 && steps_left() > 0; }
  bool epoch_is_recorded() const {
    return !record.metrics.empty() && record.metrics.back().step == step();
  }
  bool is_over() const { return steps_left() <= 0 && epoch_is_recorded(); }
};

}  // namespace ddp

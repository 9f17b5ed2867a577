#pragma once

#include "engine/train/checkpoint.h"
#include "engine/train/config.h"

namespace ddp {

// What a config makes of a training set of `count` samples.
struct RunPlan {
  RunPlan(const TrainConfig& config, int64_t count);

  // The steps that those limits allow.
  int64_t steps_within(int64_t epochs, int64_t max_steps) const;

  int global_batch_size;
  int64_t pass_samples;  // of one pass over the set, without those dropped
  int64_t pass_steps;
  int64_t steps_per_epoch;  // 0 where an epoch is a pass
  int64_t patience;
  Schedule schedule;
};

// What a run plans, where it stands, and how it has done. It is the same on every rank.
struct Run {
  RunPlan plan;
  RunProgress progress{};  // its state is the host's copy, up to date between bursts
  std::vector<EpochMetrics> metrics{};

  int64_t step() const { return progress.state.step; }
  int64_t steps_left() const {
    return is_out_of_patience() ? 0 : plan.schedule.total_steps - step();
  }
  int64_t epochs_since_best() const { return &metrics.back() - &best_of(metrics); }
  bool is_out_of_patience() const;
  int samples_left() const;  // in this epoch
  int64_t epoch() const;     // for the user, who counts passes
  bool is_due(int64_t period) const { return period != 0 && step() % period == 0; }

  // Only a pass is cut short by the run's end, and taken up again if the run is extended.
  bool epoch_is_whole() const { return plan.steps_per_epoch != 0 || samples_left() == 0; }
  bool epoch_goes_on() const { return samples_left() > 0 && steps_left() > 0; }
  bool epoch_is_recorded() const { return !metrics.empty() && metrics.back().step == step(); }
  bool is_over() const { return steps_left() <= 0 && epoch_is_recorded(); }
};

}  // namespace ddp

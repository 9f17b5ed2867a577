#pragma once

#include <optional>

#include "app/output/formats.h"
#include "engine/ops/update.h"

namespace ddp {

// A recipe in a backend's terms.
UpdateRule update_rule_of(const Recipe& recipe);
inline std::optional<double> ema_decay_of(const Options& options) {
  const bool averages = options.command == Command::train && options.recipe.model_ema;
  return averages ? std::optional(options.recipe.model_ema_decay) : std::nullopt;
}

// Gives the global batch its default for a training set of `count` samples, and refuses a recipe
// that would leave nothing to train on.
void settle_global_batch(Recipe& recipe, int ranks, int count);

// What a recipe, with its global batch settled, makes of that set.
struct RunPlan {
  // With an interval, each step takes a whole global batch, as one pass runs on into the next. What
  // the loop calls an epoch, with an evaluation at its end, is then so many steps.
  RunPlan(const Recipe& recipe, int64_t count, int64_t interval = 0);

  // Those that its epochs and max_steps allow.
  int64_t steps_of(const Recipe& recipe) const;

  int64_t epoch_samples;  // of a pass, without those dropped
  int64_t epoch_steps;
  int64_t interval;
  Schedule schedule;
};

// What a run is, what it plans, and where it stands. It is the same on every rank.
struct Run {
  RunRecord record;
  RunPlan plan;
  RunProgress progress{};  // its state is the host's copy, up to date between bursts

  int64_t step() const { return progress.state.step; }
  int64_t steps_left() const { return plan.schedule.total_steps - step(); }
  int samples_left() const;  // in this epoch
  int64_t epoch() const;     // for the user, who counts passes
  bool is_due(int64_t period) const { return period != 0 && step() % period == 0; }

  // Only a pass is cut short by the run's end, and taken up again if the run is extended.
  bool epoch_is_whole() const { return plan.interval != 0 || samples_left() == 0; }
  bool epoch_goes_on() const { return samples_left() > 0 && steps_left() > 0; }
  bool epoch_is_recorded() const {
    return !record.metrics.empty() && record.metrics.back().step == step();
  }
  bool is_over() const { return steps_left() <= 0 && epoch_is_recorded(); }
};

}  // namespace ddp

#include "engine/train/plan.h"

#include <algorithm>
#include <climits>

namespace ddp {

RunPlan::RunPlan(const TrainConfig& config, int64_t count)
    : global_batch_size(config.step.global_batch_size),
      pass_samples(config.drop_last ? count - count % global_batch_size : count),
      pass_steps((pass_samples - 1) / global_batch_size + 1),
      // An epoch's samples are counted in an int.
      steps_per_epoch(
          std::min<int64_t>(config.steps_per_epoch, std::max(INT_MAX / 2 / global_batch_size, 1))),
      patience(config.patience),
      schedule(config.schedule) {
  schedule.total_steps = steps_within(config.epochs, config.max_steps);
  const auto scheduled =
      static_cast<double>(schedule.decay_steps != 0 ? schedule.decay_steps : schedule.total_steps);
  schedule.warmup_steps += std::llround(config.warmup_epochs * static_cast<double>(pass_steps) +
                                        config.warmup_fraction * scheduled);
}

int64_t RunPlan::steps_within(int64_t epochs, int64_t max_steps) const {
  return std::min(epochs == 0 ? INT64_MAX : epochs * pass_steps,
                  max_steps == 0 ? INT64_MAX : max_steps);
}

bool Run::is_out_of_patience() const {
  return plan.patience != 0 && epoch_is_recorded() && epoch_is_whole() &&
         epochs_since_best() >= plan.patience;
}

int Run::samples_left() const {
  const int done = progress.state.position;
  if (plan.steps_per_epoch == 0) return static_cast<int>(plan.pass_samples - done);
  if (done > 0 && is_due(plan.steps_per_epoch)) return 0;
  return static_cast<int>(plan.steps_per_epoch - step() % plan.steps_per_epoch) *
         plan.global_batch_size;
}

int64_t Run::epoch() const {
  if (plan.steps_per_epoch == 0) return progress.epoch;
  return std::max<int64_t>(step() * plan.global_batch_size - 1, 0) / plan.pass_samples;
}

}  // namespace ddp

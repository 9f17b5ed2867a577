#include "engine/train/plan.h"

#include <algorithm>
#include <climits>

#include "engine/core/error.h"

namespace ddp {

UpdateRule update_rule_of(const Recipe& recipe) {
  UpdateRule rule{.momentum = static_cast<float>(recipe.momentum),
                  .weight_decay = static_cast<float>(recipe.weight_decay),
                  .beta1 = recipe.betas[0],
                  .beta2 = recipe.betas[1],
                  .eps = static_cast<float>(recipe.eps),
                  .nesterov = recipe.nesterov,
                  .max_norm = static_cast<float>(recipe.clip_grad),
                  .decay_all = recipe.decay_all};
  if (recipe.optimizer == "adam") rule.kind = UpdateRule::adam;
  if (recipe.optimizer == "adamw") rule.kind = UpdateRule::adamw;
  return rule;
}

void settle_global_batch(Recipe& recipe, int ranks, int count) {
  int& batch = recipe.global_batch_size;
  if (batch == 0)
    batch = static_cast<int>(std::min<int64_t>(int64_t{recipe.batch_size} * ranks, count));
  if (recipe.drop_last && batch > count) {
    throw bad_input(
        "--drop-last would drop all {0} training images. Give a --global-batch-size from 1 to {0}.",
        count);
  }
}

RunPlan::RunPlan(const Recipe& recipe, int64_t count, int64_t interval)
    : epoch_samples(count),
      interval(std::min<int64_t>(interval, std::max(INT_MAX / 2 / recipe.global_batch_size, 1))) {
  const int batch = recipe.global_batch_size;
  if (recipe.drop_last) epoch_samples -= epoch_samples % batch;
  epoch_steps = (epoch_samples - 1) / batch + 1;

  const int64_t steps = steps_of(recipe);
  const auto scheduled =
      static_cast<double>(recipe.lr_decay_iters != 0 ? recipe.lr_decay_iters : steps);
  schedule = {.lr = recipe.lr,
              .min_lr = recipe.min_lr,
              .warmup_steps = recipe.warmup_steps +
                              std::llround(recipe.warmup_epochs * static_cast<double>(epoch_steps) +
                                           recipe.lr_warmup_fraction * scheduled),
              .total_steps = steps,
              .decay_steps = recipe.lr_decay_iters};
  if (recipe.schedule == "cosine") schedule.kind = Schedule::cosine;
  if (recipe.schedule == "linear") schedule.kind = Schedule::linear;
}

int64_t RunPlan::steps_of(const Recipe& recipe) const {
  return std::min(recipe.epochs == 0 ? INT64_MAX : recipe.epochs * epoch_steps,
                  recipe.max_steps == 0 ? INT64_MAX : recipe.max_steps);
}

int Run::samples_left() const {
  const int done = progress.state.position;
  if (plan.interval == 0) return static_cast<int>(plan.epoch_samples - done);
  if (done > 0 && is_due(plan.interval)) return 0;
  return static_cast<int>(plan.interval - step() % plan.interval) * record.recipe.global_batch_size;
}

int64_t Run::epoch() const {
  if (plan.interval == 0) return progress.epoch;
  return std::max<int64_t>(step() * record.recipe.global_batch_size - 1, 0) / plan.epoch_samples;
}

}  // namespace ddp

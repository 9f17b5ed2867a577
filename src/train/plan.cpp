#include "train/plan.h"

#include <algorithm>

#include "util/error.h"

namespace ddp {
namespace {

int held_out_of(const Recipe& recipe, int count) {
  return static_cast<int>(std::lround(recipe.val_split * count));
}

}  // namespace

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
  const int kept = count - held_out_of(recipe, count);
  if (recipe.val_split != 0 && (kept == 0 || kept == count)) {
    throw bad_input(
        "--val-split {} holds out {} of the {} training images. Leave some in each part.",
        recipe.val_split, count - kept, count);
  }
  int& batch = recipe.global_batch_size;
  if (batch == 0)
    batch = static_cast<int>(std::min<int64_t>(int64_t{recipe.batch_size} * ranks, kept));
  if (recipe.drop_last && batch > kept) {
    throw bad_input(
        "--drop-last would drop all {0} training images. Give a --global-batch-size from 1 to {0}.",
        kept);
  }
}

RunPlan::RunPlan(const Recipe& recipe, int count)
    : held_out(held_out_of(recipe, count)), epoch_samples(count - held_out) {
  const int batch = recipe.global_batch_size;
  if (recipe.drop_last) epoch_samples -= epoch_samples % batch;
  epoch_steps = (epoch_samples - 1) / batch + 1;

  schedule = {
      .lr = recipe.lr,
      .min_lr = recipe.min_lr,
      .warmup_steps = recipe.warmup_steps + std::llround(recipe.warmup_epochs * epoch_steps),
      .total_steps = steps_of(recipe)};
  if (recipe.schedule == "cosine") schedule.kind = Schedule::cosine;
  if (recipe.schedule == "linear") schedule.kind = Schedule::linear;
}

int64_t RunPlan::steps_of(const Recipe& recipe) const {
  return std::min(recipe.epochs == 0 ? INT64_MAX : recipe.epochs * epoch_steps,
                  recipe.max_steps == 0 ? INT64_MAX : recipe.max_steps);
}

}  // namespace ddp

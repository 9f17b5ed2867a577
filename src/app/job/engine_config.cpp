#include "app/job/engine_config.h"

#include <algorithm>

#include "app/settings/table.h"
#include "build_info.h"
#include "engine/core/log.h"

namespace ddp {
namespace {

StepConfig step_config(const Options& options, const Recipe& recipe) {
  StepConfig config{
      .device = options.device,
      .precision = recipe.fp16 ? "bf16" : recipe.precision,
      .threads = options.threads,
      .micro_batch_size = recipe.batch_size,
      .global_batch_size = recipe.global_batch_size,
      .trains = options.command != Command::eval && options.command != Command::predict,
      .update = update_rule_of(recipe),
      .reference = options.reference,
      .reproducible = recipe.reproducible,
      .verify_every = options.verify_every,
      .no_sync = options.no_sync,
      .shard_optimizer = options.shard_optimizer,
      .gradient_type = recipe.grad_dtype == "bf16" ? Tensor::bf16 : Tensor::f32,
      .program = fmt::format("ddp_mnist {}", kVersion),
      .size_settings = size_flags_of(options.description)};
  if (options.command == Command::train && recipe.model_ema)
    config.ema_decay = recipe.model_ema_decay;
  if (options.bucket_mb >= 0)
    config.bucket_floats = static_cast<size_t>(options.bucket_mb * (1 << 20) / sizeof(float));
  return config;
}

Schedule schedule_of(const Recipe& recipe) {
  Schedule schedule{.lr = recipe.lr,
                    .min_lr = recipe.min_lr,
                    .warmup_steps = recipe.warmup_steps,
                    .decay_steps = recipe.lr_decay_iters};
  if (recipe.schedule == "cosine") schedule.kind = Schedule::cosine;
  if (recipe.schedule == "linear") schedule.kind = Schedule::linear;
  return schedule;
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
  int& batch = recipe.global_batch_size;
  if (batch == 0)
    batch = static_cast<int>(std::min<int64_t>(int64_t{recipe.batch_size} * ranks, count));
  if (recipe.drop_last && batch > count) {
    throw bad_input(
        "--drop-last would drop all {0} training images. Give a --global-batch-size from 1 to {0}.",
        count);
  }
}

TrainConfig train_config(const Options& options, const RunRecord& record) {
  const Recipe& recipe = record.recipe;
  TrainConfig config{.step = step_config(options, recipe),
                     .epochs = recipe.epochs,
                     .max_steps = recipe.max_steps,
                     .seed = recipe.seed,
                     .shuffles = !recipe.no_shuffle,
                     .drop_last = recipe.drop_last,
                     .schedule = schedule_of(recipe),
                     .warmup_epochs = recipe.warmup_epochs,
                     .warmup_fraction = recipe.lr_warmup_fraction,
                     .checkpoint_every = options.checkpoint_every,
                     .log_every = options.log_every,
                     .model_metadata = model_file({}, record.description).metadata,
                     .checkpoint_metadata = metadata_of(record)};
  if (reads_text(record.description)) {
    config.steps_per_epoch = options.eval_every != 0 ? options.eval_every : 1000;
  } else {
    config.eval_every = options.eval_every;
  }
  if (!options.is_trial) {
    config.dump_batches = options.dump_batches;
    config.trace_file = options.trace;
  }
  return config;
}

Device open_device(World& world, const Options& options, const Task& task, int largest_batch) {
  Device device(world, step_config(options, options.recipe), task, largest_batch);
  if (options.recipe.fp16 && world.is_root()) {
    note("--fp16: {}", device.is_gpu() ? "mixed precision is in bf16, which needs no loss scaling"
                                       : "on the CPU, training is in fp32");
  }
  const std::string& precision = options.recipe.precision;
  world.together([&] {
    if (device.is_gpu() || precision == "fp32") return;
    if (options.given.contains("--precision"))
      throw bad_input("--precision {} needs a GPU. Leave it out to train on the CPU.", precision);
    if (world.is_root()) note("on the CPU, {} becomes fp32", precision);
  });
  return device;
}

}  // namespace ddp

#include "app/job/engine_config.h"

#include <algorithm>

#include "build_info.h"
#include "engine/core/log.h"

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

StepConfig step_config(const Settings& settings) {
  const Recipe& recipe = settings.recipe;
  StepConfig config{.device = settings.device,
                    .precision = recipe.fp16 ? "bf16" : recipe.precision,
                    .threads = settings.threads,
                    .micro_batch_size = recipe.batch_size,
                    .global_batch_size = recipe.global_batch_size,
                    .trains = settings.trains(),
                    .only_lists = settings.only_lists(),
                    .update = update_rule_of(recipe),
                    .reference = settings.reference,
                    .reproducible = recipe.reproducible,
                    .verify_every = settings.verify_every,
                    .no_sync = settings.no_sync,
                    .shard_optimizer = settings.shard_optimizer,
                    .gradient_type = recipe.grad_dtype == "bf16" ? Tensor::bf16 : Tensor::f32,
                    .program = fmt::format("ddp_mnist {}", kVersion),
                    .size_settings = size_flags_of(settings.description)};
  if (settings.trains() && recipe.model_ema) config.ema_decay = recipe.model_ema_decay;
  if (settings.bucket_mb >= 0)
    config.bucket_floats = static_cast<size_t>(settings.bucket_mb * (1 << 20) / sizeof(float));
  return config;
}

TrainConfig train_config(const Job& job, const RunRecord& record) {
  const Recipe& recipe = job.recipe;
  TrainConfig config{.step = step_config(job),
                     .epochs = recipe.epochs,
                     .max_steps = recipe.max_steps,
                     .patience = recipe.patience,
                     .seed = recipe.seed,
                     .shuffles = !recipe.no_shuffle,
                     .drop_last = recipe.drop_last,
                     .schedule = {.lr = recipe.lr,
                                  .min_lr = recipe.min_lr,
                                  .warmup_steps = recipe.warmup_steps,
                                  .decay_steps = recipe.lr_decay_iters},
                     .warmup_epochs = recipe.warmup_epochs,
                     .warmup_fraction = recipe.lr_warmup_fraction,
                     .checkpoint_every = job.checkpoint_every,
                     .log_every = job.log_every,
                     .model_metadata = model_file({}, job.description).metadata,
                     .checkpoint_metadata = metadata_of(record)};
  if (recipe.schedule == "cosine") config.schedule.kind = Schedule::cosine;
  if (recipe.schedule == "linear") config.schedule.kind = Schedule::linear;
  if (job.is_of_text()) {
    config.steps_per_epoch = job.eval_every != 0 ? job.eval_every : 1000;
  } else {
    config.eval_every = job.eval_every;
  }
  if (!job.is_trial()) {
    config.dump_batches = job.dump_batches;
    config.trace_file = job.trace;
  }
  return config;
}

Device open_device(World& world, const Job& job) {
  int64_t largest_batch = job.trains() ? job.recipe.global_batch_size : job.samples;
  if (job.trains() && !job.is_of_text())
    largest_batch = std::min<int64_t>(largest_batch, job.images.train.count);
  Device device(world, step_config(job), *job.task,
                static_cast<int>(std::min<int64_t>(largest_batch, INT_MAX)));
  if (job.recipe.fp16 && world.is_root()) {
    note("--fp16: {}", device.is_gpu() ? "mixed precision is in bf16, which needs no loss scaling"
                                       : "on the CPU, training is in fp32");
  }
  const std::string& precision = job.recipe.precision;
  world.together([&] {
    if (device.is_gpu() || precision == "fp32") return;
    if (job.is_given(Flag::precision))
      throw bad_input("--precision {} needs a GPU. Leave it out to train on the CPU.", precision);
    if (world.is_root()) note("on the CPU, {} becomes fp32", precision);
  });
  return device;
}

}  // namespace ddp

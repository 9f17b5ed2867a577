#include "app/commands/train.h"

#include "app/commands/commands.h"
#include "app/commands/run_reporter.h"
#include "app/commands/train_outputs.h"
#include "app/job/model_and_data.h"
#include "app/models/models.h"
#include "app/settings/table.h"
#include "app/settings/toml.h"
#include "app/tasks/parameters_of.h"
#include "engine/core/log.h"
#include "engine/core/text.h"
#include "engine/train/broadcast.h"
#include "engine/train/loading.h"

namespace ddp {
namespace {

void describe_run(const World& world, const Options& options, const RunRecord& record,
                  const Model& model, const std::string& exchange, const RunPlan& plan,
                  bool resumes) {
  const Recipe& recipe = record.recipe;
  const int64_t trained = model.layout().parameter_count();
  const int64_t frozen = model.frozen_layout().parameter_count();
  note("model: {} with {} parameters{}; {}, lr {}", record.description.model, trained + frozen,
       frozen == 0 ? "" : fmt::format(", of which {} are trained", trained), recipe.optimizer,
       recipe.lr);
  note("global batch {}, {} an epoch{}", recipe.global_batch_size,
       count_of(plan.pass_steps, "step"), world.size() > 1 ? "; " + exchange : "");
  if (const auto remark = architecture_of(record.description).remark)
    note("{}", remark(record.description, recipe));
  if (frozen != 0) note("frozen: {}", some_of(frozen_modules(model)));
  if (world.size() > 1 && options.recipe.global_batch_size == 0 && !model.has_batch_norm()) {
    note("--global-batch-size {} would give the result of one rank", recipe.batch_size);
  }
  if (resumes && recipe.global_batch_size != int64_t{recipe.batch_size} * world.size()) {
    note("the checkpoint's global batch of {} is kept, on {} with --batch_size {}",
         recipe.global_batch_size, count_of(world.size(), "rank"), recipe.batch_size);
  }
}

void warn_of_short_run(const Recipe& recipe, const Schedule& schedule) {
  const double first_weights = std::pow(recipe.model_ema_decay, schedule.total_steps);
  if (recipe.model_ema && first_weights > 0.1) {
    note(
        "warning: after the run's {}, the first weights are still {:.0f}% of the average that is "
        "tested and saved. Lower --model-ema-decay",
        count_of(schedule.total_steps, "step"), 100 * first_weights);
  }
  if (schedule.warmup_steps > schedule.total_steps) {
    note("warning: the run ends after {} of the warm-up's {} steps", schedule.total_steps,
         schedule.warmup_steps);
  }
}

// With what the data, the files and a checkpoint have settled.
Options as_recorded(Options options, const RunRecord& record) {
  Options sized{record.description};
  take_defaults(sized, record.teacher_sizes);
  std::tie(options.description, options.recipe, options.init, options.vocab_file) =
      std::tie(sized.description, record.recipe, record.init, record.vocab_file);
  return options;
}

void refuse_flags_that_clash(const Options& options) {
  if (options.no_sync && (options.scatters() || options.verify_every != 0)) {
    throw bad_input(
        "--no-sync lets the replicas drift apart, and --reproducible, --verify-every, "
        "--shard-optimizer and --grad-dtype are for replicas that stay equal. Leave --no-sync "
        "out.");
  }
  if (options.shard_optimizer && options.verify_every != 0) {
    throw bad_input(
        "--verify-every compares the ranks' copies of the state, and with --shard-optimizer there "
        "is only one, whose faults reach all ranks alike. Leave one of them out.");
  }
}

// What the bits of a reproducible run depend on, but for its recipe. Warns where that has changed.
void note_arithmetic(World& world, const Options& options, const Device& device,
                     RunRecord& record) {
  const Texts all = world.gather(device.machine().kind);
  const std::set<std::string> kinds(all.begin(), all.end());
  const bool rounds = options.recipe.grad_dtype == "bf16";
  const std::string before =
      std::exchange(record.arithmetic,
                    fmt::format("--batch_size {}{}{} on {}",
                                std::min(record.recipe.batch_size, record.recipe.global_batch_size),
                                rounds ? " --grad-dtype bf16" : "",
                                rounds && options.shard_optimizer ? " --shard-optimizer" : "",
                                fmt::join(kinds, " and on ")));
  if (!world.is_root()) return;
  if (kinds.size() > 1)
    note(
        "warning: --reproducible: the bits depend on which rank takes which samples, since the "
        "ranks run on {}",
        fmt::join(kinds, " and on "));
  if (!before.empty() && before != record.arithmetic)
    note(
        "warning: --reproducible: the bits may differ from an unbroken run's. The checkpoint had "
        "{}, and this has {}",
        before, record.arithmetic);
}

}  // namespace

void run_training(World& world, Options& options, TimeLimit time_limit) {
  RunStart start(world, options);
  world.together([&] { refuse_flags_that_clash(options); });
  SavedModel saved;
  if (!options.init.empty() && !start.resumes()) saved = open_model(world, options, options.init);
  const auto train_on = reads_text(options.description) ? train_on_text : train_on_images;
  train_on(world, options, time_limit, start, std::move(saved));
}

void train(World& world, const Options& options, TimeLimit time_limit, RunStart& start,
           const Workload& work) {
  const RunRecord& record = work.record;
  Device device = open_device(world, options, work.task, work.largest_global_batch);
  device.announce();
  Model& model = device.replica().model;
  if (!options.init.empty() && !start.resumes()) {
    world.on_root([&] { work.load_init(model); });
    broadcast(world, device.replica().backend, model);
  } else if (!start.resumes() || options.is_trial) {
    world.together([&] { model.load_state_dict(model.random_state_dict(record.recipe.seed)); });
  }
  Communicator& communicator = device.connect();
  if (record.recipe.reproducible) note_arithmetic(world, options, device, work.record);

  OutputFolder* folder = nullptr;
  world.on_root([&] { folder = claim_outputs(options, start, work); });
  Loaders loaders = work.prepare(device.replica());
  const bool has_workers = !loaders.train->keeps_all();
  const Options settled = as_recorded(options, record);
  const TrainConfig config = train_config(options, record);
  const RunPlan plan(config, work.samples);
  const Splits* images = work.facts.images;
  RunReporter reporter(options, record, folder, images != nullptr ? images->test : Dataset());
  Trainer trainer({.device = device,
                   .communicator = communicator,
                   .task = work.task,
                   .data = std::move(loaders),
                   .folder = folder,
                   .observer = reporter,
                   .time_limit = time_limit},
                  config, plan);
  world.on_root([&] {
    describe_run(world, options, record, model, trainer.exchange(), plan, start.resumes());
    Options asked = settled;
    asked.init = options.init;
    JobFacts facts = work.facts;
    facts.ranks = world.size();
    facts.is_on_gpu = device.is_gpu();
    facts.record = &record;
    facts.resumes = start.resumes();
    warn_of_idle_flags(asked, facts);
    warn_of_short_run(record.recipe, plan.schedule);
    if (options.given.contains("--num-workers") && !has_workers)
      note("--num-workers is not needed: the data is in memory");
    if (options.is_trial) return;
    if (options.tensorboard) folder->use_tensorboard();
    if (!start.has_done(plan.schedule.total_steps))
      folder->save_recipe(config_text(settled, world.size()));
    note("output: {}", folder->path().string());
  });
  if (options.is_trial) return trainer.try_step();
  start.restore(trainer, record);
  try {
    trainer.train();
  } catch (const LoadError& error) {
    const bool is_saved = folder != nullptr && !folder->last_good_checkpoint().empty();
    if (images == nullptr || !is_saved || error.status != Status::bad_input) throw;
    // The run's samples are fixed, so taking a file away would make another data set.
    throw SharedError(bad_input(
        "{}\nA resume needs a valid image under each name, so replace the file and do not remove "
        "it. `ddp_mnist download --stream`, with this run's flags for the data, names all bad "
        "files.",
        world.wording().apply(error).what()));
  }
  world.on_root([&] { save_files(*folder, work, options.overwrite); });
  work.finish(device.replica());
}

}  // namespace ddp

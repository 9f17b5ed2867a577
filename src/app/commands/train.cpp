#include "app/commands/commands.h"
#include "app/commands/run_reporter.h"
#include "app/job/engine_config.h"
#include "app/models/models.h"
#include "app/tasks/parameters_of.h"
#include "app/util/strings.h"
#include "engine/core/log.h"
#include "engine/train/loading.h"

namespace ddp {
namespace {

void describe_run(const World& world, const Job& job, const Model& model,
                  const std::string& exchange, const RunPlan& plan) {
  const Recipe& recipe = job.recipe;
  const int64_t trained = model.layout().parameter_count();
  const int64_t frozen = model.frozen_layout().parameter_count();
  note("model: {} with {} parameters{}; {}, lr {}", job.description.model, trained + frozen,
       frozen == 0 ? "" : fmt::format(", of which {} are trained", trained), recipe.optimizer,
       recipe.lr);
  note("global batch {}, {} an epoch{}", recipe.global_batch_size,
       count_of(plan.pass_steps, "step"), world.size() > 1 ? "; " + exchange : "");
  if (const auto remark = architecture_of(job.description).remark)
    note("{}", remark(job.description, recipe));
  if (frozen != 0) note("frozen: {}", some_of(frozen_modules(model)));
  if (world.size() > 1 && !job.is_given(Flag::global_batch_size) && !job.resumes() &&
      !model.has_batch_norm()) {
    note("--global-batch-size {} would give the result of one rank", recipe.batch_size);
  }
  if (job.resumes() && recipe.global_batch_size != int64_t{recipe.batch_size} * world.size()) {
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

// What the bits of a reproducible run depend on, but for its recipe. Warns where that has changed.
std::string arithmetic_of(World& world, const Job& job, const Device& device) {
  const Texts all = world.gather(device.machine().kind);
  const std::set<std::string> kinds(all.begin(), all.end());
  const bool rounds = job.recipe.grad_dtype == "bf16";
  const std::string& before = job.record.arithmetic;
  std::string now = fmt::format(
      "--batch_size {}{}{} on {}", std::min(job.recipe.batch_size, job.recipe.global_batch_size),
      rounds ? " --grad-dtype bf16" : "", rounds && job.shard_optimizer ? " --shard-optimizer" : "",
      fmt::join(kinds, " and on "));
  if (!world.is_root()) return now;
  if (kinds.size() > 1)
    note(
        "warning: --reproducible: the bits depend on which rank takes which samples, since the "
        "ranks run on {}",
        fmt::join(kinds, " and on "));
  if (!before.empty() && before != now)
    note(
        "warning: --reproducible: the bits may differ from an unbroken run's. The checkpoint had "
        "{}, and this has {}",
        before, now);
  return now;
}

// Returns its checksum. A new run first tests it, where that means something.
std::string load_teacher(const Job& job, const Replica& student, Loader* test) {
  const bool is_tested =
      !job.resumes() && !job.is_trial() && job.teacher->can_be_tested(job.description, job.images);
  std::string checksum = job.teacher->load(student, is_tested ? test : nullptr);
  const std::string& before = job.record.teacher;
  if (!job.resumes() || before == checksum) return checksum;
  throw SharedError(bad_input(
      "a resume cannot change the teacher: the checkpoint's is {}, and this is {}. Give the run's "
      "--teacher-model-file, or start a new run from the checkpoint's weights with --init.",
      before.empty() ? "none" : before, checksum));
}

// A corpus has a test part, which is scored only at the end.
void score_test_part(const Job& job, const Replica& replica) {
  const auto loader = make_test_loader(replica, job);
  if (!loader) return;
  const Evaluation result = evaluate(replica, *job.task, *loader);
  replica.world.on_root([&] {
    print_line(stdout, fmt::format("On the test part, Loss: {:.4f}{}, Accuracy: {:.4f}",
                                   result.loss, terms_text(result.terms), result.accuracy));
  });
}

void tell_of_end(Trainer& trainer, const OutputFolder& folder) {
  const Run& run = trainer.run();
  if (run.step() < run.plan.schedule.total_steps) {
    note(
        "the run ends early, after {} without a new best. A resume with more --patience would go "
        "on",
        count_of(run.epochs_since_best(), run.plan.steps_per_epoch == 0 ? "epoch" : "evaluation"));
  }
  note("{}", trainer.times().line());
  note("best: {}, in {}", best_epoch_text(run.metrics),
       (folder.path() / "best.safetensors").string());
}

void suggest_bf16(const Job& job, const Device& device, const Backend& backend) {
  const bool is_small = is_for_mnist(job.description);
  if (!is_small && device.config().precision == "fp32" && backend.has_tensor_cores())
    note("fp32 leaves this GPU's tensor cores idle; --precision bf16 is several times faster");
}

}  // namespace

void train(World& world, const Job& job, TimeLimit time_limit) {
  Device device = open_device(world, job);
  device.announce();
  const Replica replica = device.replica();
  if (world.is_root()) suggest_bf16(job, device, replica.backend);
  Communicator& communicator = device.connect();
  load_first_weights(job, replica);
  RunRecord record = job.record;
  if (job.recipe.reproducible) record.arithmetic = arithmetic_of(world, job, device);

  OutputFolder* folder = nullptr;
  world.on_root([&] { folder = claim_outputs(job); });
  Loaders loaders = make_loaders(replica, job);
  if (job.teacher) record.teacher = load_teacher(job, replica, loaders.test.get());
  const bool has_workers = !loaders.train->keeps_all();
  const TrainConfig config = train_config(job, record);
  const RunPlan plan(config, job.samples);
  RunReporter reporter(job, record, folder);
  Trainer trainer({.device = device,
                   .communicator = communicator,
                   .task = *job.task,
                   .data = std::move(loaders),
                   .folder = folder,
                   .observer = reporter,
                   .time_limit = time_limit},
                  config, plan);
  world.on_root([&] {
    describe_run(world, job, replica.model, trainer.exchange(), plan);
    warn_of_idle_flags(job, world.size(), device.is_gpu());
    warn_of_short_run(job.recipe, plan.schedule);
    if (job.is_of_text() && job.resumes() && job.recipe.patience != 0 &&
        !job.is_given(Flag::eval_every)) {
      note(
          "warning: --patience counts evaluations, which are now 1000 steps apart. Repeat the "
          "run's --eval-every and --eval-iters, if it had any");
    }
    if (job.is_given(Flag::num_workers) && !has_workers)
      note("--num-workers is not needed: the data is in memory");
    if (job.is_trial()) return;
    if (job.tensorboard) folder->use_tensorboard();
    if (!job.start->has_done(plan.schedule.total_steps))
      folder->save_recipe(recipe_text(job, world.size()));
    note("output: {}", folder->path().string());
  });
  if (job.is_trial()) return trainer.try_step();
  job.start->restore(trainer, record);
  try {
    trainer.train();
  } catch (const LoadError& error) {
    const bool is_saved = folder != nullptr && !folder->last_good_checkpoint().empty();
    if (job.is_of_text() || !is_saved || error.status != Status::bad_input) throw;
    // The run's samples are fixed, so taking a file away would make another data set.
    throw SharedError(bad_input(
        "{}\nA resume needs a valid image under each name, so replace the file and do not remove "
        "it. `ddp_mnist download --stream`, with this run's flags for the data, names all bad "
        "files.",
        world.wording().apply(error).what()));
  }
  world.on_root([&] { save_files(*folder, job, /*is_finished=*/true); });
  trainer.times().turn_to(TimeSplit::evaluating);
  if (job.corpus) score_test_part(job, replica);
  if (world.is_root()) tell_of_end(trainer, *folder);
}

}  // namespace ddp

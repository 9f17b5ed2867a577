#include "commands/commands.h"

#include "config/table.h"
#include "config/toml.h"
#include "setup/class_matching.h"
#include "setup/device.h"
#include "setup/inputs.h"
#include "setup/loaders.h"
#include "setup/model_and_data.h"
#include "setup/model_file.h"
#include "setup/resume.h"
#include "setup/teacher.h"
#include "tasks/distillation.h"
#include "train/broadcast.h"
#include "util/log.h"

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
       count_of(plan.epoch_steps, "step"), world.size() > 1 ? "; " + exchange : "");
  if (const auto remark = architecture_of(record.description).remark)
    note("{}", remark(record.description, recipe));
  if (plan.held_out != 0) note("{} held out for validation", count_of(plan.held_out, "image"));
  if (world.size() > 1 && options.recipe.global_batch_size == 0) {
    note("--global-batch-size {} would give the result of one rank", recipe.batch_size);
  }
  if (resumes && recipe.global_batch_size != int64_t{recipe.batch_size} * world.size()) {
    note("the checkpoint's global batch of {} is kept, on {} with --batch_size {}",
         recipe.global_batch_size, count_of(world.size(), "rank"), recipe.batch_size);
  }
}

void warn_of_idle_flags(Options options, const RunRecord& record, const Schedule& schedule) {
  const auto warn = [](bool idle, const std::string& flag, const std::string& need) {
    if (idle) note("warning: {} has no effect without {}", flag, need);
  };
  for (const Setting& setting : flags_of(options)) {
    const Texts models = only_for(setting.flag(), record.description.model);
    const bool is_on = options.given.contains(setting.flag()) && setting.text() != "0" &&
                       setting.text() != "false";
    warn(is_on && !models.empty(), setting.flag(),
         fmt::format("--model {}", fmt::join(models, " or ")));
  }
  const Recipe& recipe = record.recipe;
  const bool sgd = recipe.optimizer == "sgd";
  warn(sgd && recipe.betas != Recipe().betas, "--betas", "--optimizer adam or adamw");
  warn(sgd && recipe.eps != Recipe().eps, "--eps", "--optimizer adam or adamw");
  warn(schedule.kind == Schedule::constant && recipe.min_lr != 0, "--min-lr",
       "--schedule cosine or linear");
  warn(!recipe.decay_all && recipe.weight_decay == 0 && options.given.contains("--decay-all"),
       "--decay-all", "--weight-decay");
  warn(!recipe.crops_and_resizes() && recipe.scale != Recipe().scale, "--scale", "--augment rrc");
  warn(!recipe.crops_and_resizes() && recipe.ratio != Recipe().ratio, "--ratio", "--augment rrc");
  warn(!recipe.model_ema && recipe.model_ema_decay != Recipe().model_ema_decay, "--model-ema-decay",
       "--model-ema");
  const bool ignores_labels = !recipe.teacher_model_file.empty() && !recipe.mixes();
  warn(ignores_labels && recipe.label_smoothing != 0, "with a teacher, --label-smoothing",
       "--mixup or --cutmix");
  warn(!recipe.crops_and_resizes() && options.given.contains("--train-interpolation"),
       "--train-interpolation", "--augment rrc");
  warn(record.description.model_type.empty() && !options.att_prob_quantizer_type.empty(),
       "--att-prob-quantizer-type", "--model-type extra-res");
  warn(options.json, "--json", "eval, predict or check");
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

// What DeiT's scripts do for --aa noaug. A model's file knows its own input.
void take_deits_pipeline(Options& options, bool is_described) {
  take_defaults(options, {{"--augment", "rrc,flip"}, {"--train-interpolation", "bilinear"}});
  if (is_described) return;
  ModelDescription& description = options.description;
  take_defaults(options, {{"--interpolation", "bicubic"},
                          {"--mean", "0.485,0.456,0.406"},
                          {"--std", "0.229,0.224,0.225"}});
  if (description.image_size.empty()) description.image_size = {224, 224};
  description.input = {3, description.image_size[0], description.image_size[1]};
}

// On rank 0. The head is the file's, a new one, or the rows of those classes that the file knows.
void load_first_weights(Model& model, SavedModel saved, const RunRecord& record, const Splits& data,
                        const std::string& path) {
  const StateDict fresh = model.random_state_dict(record.recipe.seed);
  const bool by_name = matches_by_name(saved, data);
  const std::string remark = by_name ? match_head(saved, record.description, fresh)
                                     : renew_head(saved.weights, record.description, fresh);
  load_weights(model, saved, record.description, path);
  if (!remark.empty()) return note("{}", remark);
  if (!by_name && saved.description && saved.description->class_names != data.class_names) {
    note("--init: {}, so they are matched by their order",
         are_named_otherwise(saved, data) ? "the classes have other names in the model"
                                          : "only one side names its classes");
  }
}

}  // namespace

void run_training(World& world, Options options, TimeLimit time_limit) {
  RunStart start(world, options);
  SavedModel saved = options.init.empty() ? SavedModel() : open_model(world, options, options.init);
  std::optional<Teacher> teacher;
  if (!options.recipe.teacher_model_file.empty()) teacher.emplace(world, options);
  if (!start.resumes()) {
    world.together([&] { take_defaults_of_model(options); });
    if (options.aa == "noaug") take_deits_pipeline(options, saved.description.has_value());
    if (teacher && !saved.description) teacher->lend_input(options);
  }
  if (options.recipe.crops_and_resizes()) {
    options.stream = true;
    if (options.description.crop_pct == 0 && !saved.is_pretrained && !start.resumes())
      options.description.crop_pct = 0.875;
  }
  world.together([&] { check_model(options.description, options.recipe); });
  const Splits data = load_data_for(world, options, saved, options.init);
  if ((saved.is_pretrained || matches_by_name(saved, data)) && !options.given.contains("--classes"))
    options.description.classes = 0;
  if (data.is_users_own && !start.resumes() && !options.given.contains("--dataset")) {
    options.description.dataset = kOwnData;
  }
  RunRecord record;
  Recipe& recipe = record.recipe;
  world.together([&] {
    record = start.record(options, data);
    fit_to_data(record.description, data);
    if (teacher) teacher->fit_to(record.description, data);
    settle_global_batch(recipe, world.size(), data.train.count);
  });
  require_same_on_all_ranks(world, record.data + "\n" + settings_text(record.description, recipe));

  const Classification classification(record.description, recipe, data.test);
  const auto distillation =
      teacher ? std::optional(Distillation(classification, teacher->description())) : std::nullopt;
  const Task& task = distillation ? *distillation : classification;
  Device device(world, options, task, std::min(recipe.global_batch_size, data.train.count));
  device.announce();
  Model& model = device.replica().model;
  if (!options.init.empty()) {
    world.on_root([&] { load_first_weights(model, std::move(saved), record, data, options.init); });
    broadcast(world, device.replica().backend, model);
  } else if (!start.resumes()) {
    world.together([&] { model.load_state_dict(model.random_state_dict(recipe.seed)); });
  }
  Communicator& communicator = device.connect();

  RunFolder* folder = nullptr;
  world.on_root([&] { folder = &start.folder(options); });
  const RunPlan plan(recipe, data.train.count);
  Loaders loaders = make_loaders(device.replica(), data, {record, plan}, options);
  if (teacher) {
    const std::string checksum =
        teacher->load(device.replica(), start.resumes() ? nullptr : loaders.test.get());
    const std::string before = std::exchange(record.teacher, checksum);
    if (start.resumes() && before != checksum) {
      throw SharedError(bad_input(
          "a resume cannot change the teacher: the checkpoint's is {}, and this is {}. Give the "
          "run's --teacher-model-file, or start a new run from the checkpoint's weights with "
          "--init.",
          before.empty() ? "none" : before, checksum));
    }
  }
  const Run run{record, plan};
  const bool has_workers = !loaders.train->keeps_all();
  std::optional<Trainer> trainer;
  world.together([&] {
    trainer.emplace(device.replica(), communicator, task, std::move(loaders), run, options,
                    time_limit, folder);
  });
  world.on_root([&] {
    describe_run(world, options, record, model, trainer->exchange(), plan, start.resumes());
    warn_of_idle_flags(options, record, plan.schedule);
    if (options.given.contains("--num-workers") && !has_workers)
      note("--num-workers is not needed: the data is in memory");
    if (plan.held_out != 0 && data.validation.count != 0) {
      note("warning: with --val-split, the data's own validation set is not used");
    }
    if (options.tensorboard) folder->use_tensorboard();
    if (!start.has_done(plan.schedule.total_steps)) {
      Options settled = options;
      std::tie(settled.description, settled.recipe, settled.init) =
          std::tie(record.description, recipe, record.init);
      folder->save_recipe(config_text(settled, world.size()));
    }
    note("output: {}", folder->path().string());
  });
  start.restore(*trainer);
  trainer->run();
}

}  // namespace ddp

#include "commands/commands.h"

#include <nlohmann/json.hpp>

#include "build_info.h"
#include "config/table.h"
#include "config/toml.h"
#include "setup/class_matching.h"
#include "setup/device.h"
#include "setup/inputs.h"
#include "setup/model_file.h"
#include "setup/resume.h"
#include "tasks/classification.h"
#include "tasks/image_loader.h"
#include "train/broadcast.h"
#include "util/log.h"

namespace ddp {
namespace {

void describe_run(const World& world, const Options& options, const RunRecord& record,
                  const Model& model, const std::string& exchange, const RunPlan& plan,
                  bool resumes) {
  const Recipe& recipe = record.recipe;
  note("model: {} with {} parameters; {}, lr {}", record.description.model,
       model.layout().parameter_count(), recipe.optimizer, recipe.lr);
  note("global batch {}, {} an epoch{}", recipe.global_batch_size,
       count_of(plan.epoch_steps, "step"), world.size() > 1 ? "; " + exchange : "");
  if (plan.held_out != 0) note("{} held out for validation", count_of(plan.held_out, "image"));
  if (world.size() > 1 && options.recipe.global_batch_size == 0) {
    note("--global-batch-size {} would give the result of one rank", recipe.batch_size);
  }
  if (resumes && recipe.global_batch_size != int64_t{recipe.batch_size} * world.size()) {
    note("the checkpoint's global batch of {} is kept, on {} with --batch_size {}",
         recipe.global_batch_size, count_of(world.size(), "rank"), recipe.batch_size);
  }
  if (options.given.contains("--num-workers")) {
    note("--num-workers is not needed: the data is in memory");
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
  warn(options.json, "--json", "eval, predict or check");
  if (schedule.warmup_steps > schedule.total_steps) {
    note("warning: the run ends after {} of the warm-up's {} steps", schedule.total_steps,
         schedule.warmup_steps);
  }
}

// What a file says of its model holds, but for what the user has typed.
ModelDescription describe(const SavedModel& saved, Options options) {
  if (!saved.description) return options.description;
  Options merged{*saved.description};
  if (merged.description.hidden.empty()) options.given.insert("--hidden");
  if (options.command == Command::train) {
    merged.description.dataset = options.description.dataset;
    merged.description.class_names.clear();
  }
  const std::vector<Setting> typed = flags_of(options);
  for (size_t i = 0; const Setting& setting : flags_of(merged)) {
    const Setting& own = typed[i++];
    if (own.part == Setting::model && options.given.contains(own.flag())) setting.set(own.text());
  }
  return merged.description;
}

// What decides which calls to the world a rank makes.
std::string conduct_text(Options options) {
  constexpr std::array kCommands{"train", "eval", "download", "check", "predict"};
  std::string text = fmt::format("version {}\nthe command {}", kVersion,
                                 kCommands.at(static_cast<int>(options.command)));
  for (const Setting& setting : flags_of(options)) {
    if (setting.is(kAllOrNoRanks))
      text += fmt::format("\n{}: {}", setting.flag(), setting.has_value());
    if (!setting.is(kAllRanks)) continue;
    text +=
        fmt::format("\n{}{} {}", setting.flag(), setting.is_switch() ? ":" : "", setting.text());
  }
  return text;
}

void print_result(const std::string& text) {
  print_line(stdout, text);
  if (std::ferror(stdout) != 0) {
    throw failure("cannot print the result: {}. Check where stdout leads.", errno_text());
  }
}

// Gives `options` the file's description, and the file the names of that model.
SavedModel open_model(World& world, Options& options, const std::string& path) {
  SavedModel saved = open_model_file(world, path);
  options.description = describe(saved, options);
  if (!saved.description) unwrap_names(saved.weights, options.description);
  return saved;
}

// Reads the images with the channels that the weights want, if there are any.
Splits load_data_for(World& world, Options options, const SavedModel& saved,
                     const std::string& path) {
  const bool wants_own = options.description.dataset == kOwnData;
  if (wants_own) {
    options.description.dataset = ModelDescription().dataset;
    world.on_root([&] {
      if (!data_source(options).needs_download()) return;
      throw bad_input(
          "the model was trained on your own files, and {} has none. Name them with --data_dir.",
          options.data_dir);
    });
  }
  Splits data = load_data(world, options);
  const auto [height, width] = std::pair(data.train.height, data.train.width);
  const int wanted =
      saved.description ? 0 : channels_of(saved.weights, options.description, height * width);
  // Ranks may have different data, which is found out later.
  if (const auto channels =
          static_cast<int>(world.max(wanted == data.train.channels ? 0 : wanted))) {
    options.description.input = {channels, height, width};
    data = {};
    data = load_data(world, options);
  }
  if (!world.is_root()) return data;
  if (wants_own && !data.is_users_own) {
    note(
        "warning: the model was trained on other files than this data set. Name them with "
        "--data_dir");
  }
  if (!path.empty() && !saved.description && !options.given.contains("--class-order")) {
    if (const std::string warning = warning_of_class_order(data, path); !warning.empty())
      note("{}", warning);
  }
  return data;
}

Loaders loaders_of(Backend& backend, const Splits& data, const Run& run) {
  const auto of = [&](const Dataset& part) {
    return std::make_unique<ImageLoader>(backend, part, run.record.description);
  };
  auto train = of(data.train);
  std::unique_ptr<Loader> validation;
  if (run.plan.held_out != 0) {
    validation = train->split_off(run.plan.held_out, run.record.recipe.seed);
  } else if (data.validation.count != 0) {
    validation = of(data.validation);
  }
  return {std::move(train), of(data.test), std::move(validation)};
}

void train(World& world, Options options, TimeLimit time_limit) {
  RunStart start(world, options);
  SavedModel saved = options.init.empty() ? SavedModel() : open_model(world, options, options.init);
  const Splits data = load_data_for(world, options, saved, options.init);
  const bool by_name = matches_by_name(saved, data);
  if (by_name && !options.given.contains("--classes")) options.description.classes = 0;
  if (data.is_users_own && !start.resumes() && !options.given.contains("--dataset")) {
    options.description.dataset = kOwnData;
  }
  RunRecord record;
  Recipe& recipe = record.recipe;
  world.together([&] {
    record = start.record(options, fingerprint(data), data.was_read_otherwise);
    fit_to_data(record.description, data);
    settle_global_batch(recipe, world.size(), data.train.count);
  });
  require_same_on_all_ranks(world, record.data + "\n" + settings_text(record.description, recipe));

  const Classification task(record.description, recipe, data.test);
  Device device(world, options, task, std::min(recipe.global_batch_size, data.train.count));
  device.announce();
  Model& model = device.replica().model;
  const StateDict fresh = model.random_state_dict(recipe.seed);
  if (!options.init.empty()) {
    world.on_root([&] {
      const std::string remark = by_name ? match_head(saved, record.description, fresh) : "";
      load_weights(model, std::move(saved.weights), options.init);
      if (!remark.empty()) note("{}", remark);
      if (!by_name && saved.description && saved.description->class_names != data.class_names) {
        note("--init: only one side names its classes, so they are matched by their order");
      }
    });
    broadcast(world, device.replica().backend, model);
  } else if (!start.resumes()) {
    world.together([&] { model.load_state_dict(fresh); });
  }
  Communicator& communicator = device.connect();

  RunFolder* folder = nullptr;
  world.on_root([&] { folder = &start.folder(options); });
  const RunPlan plan(recipe, data.train.count);
  std::optional<Trainer> trainer;
  world.together([&] {
    const Run run{record, plan};
    trainer.emplace(device.replica(), communicator, task,
                    loaders_of(device.replica().backend, data, run), run, options, time_limit,
                    folder);
  });
  world.on_root([&] {
    describe_run(world, options, record, model, trainer->exchange(), plan, start.resumes());
    warn_of_idle_flags(options, record, plan.schedule);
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

void eval(World& world, Options options) {
  SavedModel saved = open_model(world, options, options.checkpoint);
  Splits data = load_data_for(world, options, saved, options.checkpoint);
  renumber_classes(data, options.description);
  require_same_on_all_ranks(
      world, fingerprint(data) + "\n" + settings_text(options.description, options.recipe));
  world.together([&] { fit_to_data(options.description, data); });

  const Classification task(options.description, options.recipe);
  Device device(world, options, task, data.test.count);
  device.announce();
  const Replica replica = device.replica();
  world.on_root([&] { load_weights(replica.model, std::move(saved.weights), options.checkpoint); });
  broadcast(world, replica.backend, replica.model);
  ImageLoader test(replica.backend, data.test, options.description);
  const Evaluation result = evaluate(replica, task, test);
  world.on_root([&] {
    const int64_t correct = std::llround(result.accuracy * data.test.count);
    const nlohmann::json fields{{"test_loss", result.loss},
                                {"test_accuracy", result.accuracy},
                                {"correct", correct},
                                {"count", data.test.count}};
    print_result(options.json
                     ? fields.dump()
                     : fmt::format("Test loss: {:.4f}, Test accuracy: {:.4f} ({} of {})",
                                   result.loss, result.accuracy, correct, data.test.count));
  });
}

void classify(World& world, Options options) {
  SavedModel saved = open_model(world, options, options.checkpoint);
  complete_description(options.description, saved.weights);
  const auto load = [&](Model& model) {
    load_weights(model, std::move(saved.weights), options.checkpoint);
  };
  world.on_root([&] { print_result(predict(options, load)); });
}

}  // namespace

void run_command(World& world, const Options& options, TimeLimit time_limit) {
  require_same_on_all_ranks(world, conduct_text(options));
  if (options.command == Command::train) train(world, options, time_limit);
  if (options.command == Command::eval) eval(world, options);
  if (options.command == Command::predict) classify(world, options);
  if (options.command == Command::download) load_data(world, options);
  if (options.command == Command::check) check_cluster(world, options);
}

}  // namespace ddp

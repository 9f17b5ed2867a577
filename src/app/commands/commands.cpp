#include "app/commands/commands.h"

#include <nlohmann/json.hpp>

#include "app/data/decode.h"
#include "app/data/hub.h"
#include "app/job/class_matching.h"
#include "app/job/engine_config.h"
#include "app/job/idle_flags.h"
#include "app/job/inputs.h"
#include "app/job/loaders.h"
#include "app/job/model_and_data.h"
#include "app/job/model_file.h"
#include "app/job/pretrained.h"
#include "app/job/stated_input.h"
#include "app/job/text_data.h"
#include "app/settings/table.h"
#include "app/tasks/classification.h"
#include "app/util/wording.h"
#include "build_info.h"
#include "engine/core/log.h"
#include "engine/train/broadcast.h"
#include "engine/train/evaluation.h"

namespace ddp {
namespace {

// What decides which calls to the world a rank makes.
std::string conduct_text(Options options) {
  std::string text = fmt::format("version {}\nthe command {}", kVersion, name_of(options.command));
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

void eval(World& world, Options& options) {
  SavedModel saved = open_model(world, options, options.checkpoint);
  if (reads_text(options.description)) {
    const std::string result = evaluate_on_text(world, options, std::move(saved));
    return world.on_root([&] {
      warn_of_idle_flags(options,
                         {.has_tokenized_corpus = names_tokenized_corpus(options.data_dir)});
      print_result(result);
    });
  }
  world.together([&] {
    require_stated_input(saved, options, options.description, options.checkpoint, world.is_root());
  });
  Splits data = load_data_for(world, options, saved, options.checkpoint);
  ClassMatch match;
  world.together([&] {
    match =
        match_classes(saved, options.description, data, data.classes(), given_class_order(options));
    match.require_certain(options.checkpoint);
  });
  if (world.is_root() && !match.remark.empty()) note("{}", match.remark);
  const int classes = options.description.classes;
  if (world.is_root() && !match.is_by_name && !data.class_names.empty() &&
      classes > std::ssize(data.class_names)) {
    note(
        "warning: the model does not name its {} classes, so these {} are taken for its first ones",
        classes, data.class_names.size());
  }
  if (world.is_root()) warn_of_idle_flags(options, {.images = &data});
  world.together([&] { renumber_classes(data, match, options.description); });
  require_same_on_all_ranks(
      world, fingerprint(data) + "\n" + settings_text(options.description, options.recipe));
  world.together([&] { fit_to_data(options.description, data); });

  const Classification task(options.description, options.recipe);
  Device device = open_device(world, options, task, data.test.count);
  device.announce();
  const Replica replica = device.replica();
  world.on_root([&] {
    load_weights(replica.model, std::move(saved), options.description, options.checkpoint);
  });
  broadcast(world, replica.backend, replica.model);
  const Evaluation result = evaluate(replica, task, *make_test_loader(replica, data.test, options));
  world.on_root([&] {
    const int64_t correct = std::llround(result.accuracy * data.test.count);
    nlohmann::json fields{{"test_loss", result.loss},
                          {"test_accuracy", result.accuracy},
                          {"correct", correct},
                          {"count", data.test.count}};
    if (result.top5) fields["test_top5"] = *result.top5;
    print_result(options.json
                     ? fields.dump()
                     : fmt::format("Test loss: {:.4f}, Test accuracy: {:.4f} ({} of {})",
                                   result.loss, result.accuracy, correct, data.test.count));
  });
}

void classify(World& world, Options& options) {
  SavedModel saved = open_model(world, options, options.checkpoint);
  if (!options.given.contains("--device")) options.device = "cpu";
  const auto answer = reads_text(options.description) ? fill_masks : predict;
  world.on_root([&] {
    warn_of_idle_flags(options, {});
    print_result(answer(options, std::move(saved)));
  });
}

// With a model, the data is looked for only if it is named, and only --stream decodes all of it.
void download_inputs(World& world, Options options) {
  if (world.is_root()) warn_of_idle_flags(options, {});
  if (is_on_hub(options.recipe.teacher_model_file)) {
    Options teachers;
    open_model(world, teachers, options.recipe.teacher_model_file);
  }
  const std::string name = options.init.empty() ? options.checkpoint : options.init;
  std::error_code unreadable;
  if (is_on_hub(name) || fs::is_directory(name, unreadable)) {
    open_model(world, options, name);
    world.on_root([&] {
      note("model: {} is in {}", name, find_model(name, options).weights.parent_path().string());
    });
    if (!options.given.contains("--dataset") && !options.given.contains("--data-dir")) return;
    options.stream = true;
  }
  if (reads_text(options.description)) return;
  world.on_root([&] { refuse_needless_download(options); });
  const Splits data = load_data(world, options);
  if (!options.given.contains("--stream")) return;
  world.together_patiently([&] {
    if (world.is_root()) check_files(data);
  });
}

// Only now is it known which flags would help this job.
Error with_advice_on_memory(const Error& error, const Options& options) {
  std::string flags = size_flags_of(options.description);
  if (error.advice == advice::kMoreMemory.plain) {
    flags = options.command == Command::tokenize   ? "--threads"
            : options.command == Command::download ? "--image-size"
                                                   : "--batch_size, " + flags;
  } else if (error.advice != advice::kSmallerBatch.plain) {
    return error;
  }
  return {error.status, fmt::format("{} Or lower {}.", flag_wording().apply(error).what(), flags)};
}

}  // namespace

void run_command(World& world, Options options, TimeLimit time_limit) try {
  require_same_on_all_ranks(world, conduct_text(options));
  if (options.command == Command::train) run_training(world, options, time_limit);
  if (options.command == Command::eval) eval(world, options);
  if (options.command == Command::predict) classify(world, options);
  if (options.command == Command::download) download_inputs(world, options);
  if (options.command == Command::tokenize) {
    if (world.is_root()) warn_of_idle_flags(options, {});
    tokenize(world, options);
  }
  if (options.command == Command::check) check_cluster(world, options, time_limit);
} catch (const SharedError& error) {
  throw SharedError(with_advice_on_memory(error, options));
} catch (const std::exception& exception) {
  throw with_advice_on_memory(as_error(exception), options);
}

}  // namespace ddp

#include "app/commands/train.h"
#include "app/job/class_matching.h"
#include "app/job/inputs.h"
#include "app/job/loaders.h"
#include "app/job/model_and_data.h"
#include "app/job/model_file.h"
#include "app/job/stated_input.h"
#include "app/job/teacher.h"
#include "app/job/unseen_test_set.h"
#include "app/settings/table.h"
#include "app/tasks/distillation.h"
#include "app/tasks/parameters_of.h"
#include "engine/core/log.h"

namespace ddp {
namespace {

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

// Whether the run keeps a head that is larger than its labels need.
bool keeps_spare_classes(const SavedModel& saved, const Splits& data) {
  return saved.description && !saved.is_pretrained && saved.description->class_names.empty() &&
         data.class_names.empty() && data.classes() <= saved.description->classes;
}

// Gives the head the rows of the classes that the file knows, and those of `fresh` for the others.
// Returns what to tell the user.
std::string fit_head(SavedModel& saved, const ModelDescription& model, const Splits& data,
                     const Options& options, const StateDict& fresh) {
  const ClassMatch match =
      match_classes(saved, model, data, model.classes, given_class_order(options));
  const std::string head = head_prefix(model);
  if (match.model_classes == 0 && !lacks_head(saved.weights, model)) return "";  // loading says why
  const bool fits =
      match.is_by_name ? match.model_classes != 0 : match.model_classes == model.classes;
  if (!fits) {
    take_under(head, saved.weights);
    for (const char* part : {"weight", "bias"}) saved.weights[head + part] = fresh.at(head + part);
    if (!saved.description || saved.is_pretrained) {
      return fmt::format("--init: the head, {}*, is {}, so a new one is drawn for these {}", head,
                         match.model_classes == 0
                             ? "missing or no single layer"
                             : fmt::format("for {} classes", match.model_classes),
                         model.classes);
    }
  }
  if (fits) take_rows_of_head(saved.weights, match, head, fresh);
  const auto added = fits ? std::ranges::count(match.rows, -1) : model.classes;
  const auto kept = model.classes - added;
  if (added != 0 || kept != match.model_classes) {
    return fmt::format("--init: classes are matched by name, with {} kept, {} new and {} left out",
                       kept, added, match.model_classes - kept);
  }
  if (match.doubt.empty()) return match.remark.empty() ? "" : "--init: " + match.remark;
  return fmt::format(
      "warning: {} does not name these classes. {}. If it was trained so, give that --class-order",
      options.init, match.doubt);
}

}  // namespace

void train_on_images(World& world, Options options, TimeLimit time_limit, RunStart& start,
                     SavedModel saved) {
  if (!options.vocab_file.empty() && !options.given.contains("--model"))
    throw SharedError(
        bad_input("--vocab-file is for a model of text. Add --model bert or megatron-bert."));
  std::optional<Teacher> teacher;
  if (!options.recipe.teacher_model_file.empty()) teacher.emplace(world, options);
  if (!start.resumes()) {
    world.together([&] { take_defaults_of_model(options); });
    if (options.aa == "noaug") take_deits_pipeline(options, saved.description.has_value());
    if (teacher && !saved.description) teacher->lend_input(options);
    if (teacher) world.together([&] { teacher->require_stated_input(options, saved); });
  }
  if (options.recipe.crops_and_resizes()) {
    options.stream = true;
    if (options.description.crop_pct == 0 && !saved.is_pretrained && !start.resumes())
      options.description.crop_pct = 0.875;
  }
  world.together([&] { check_model(options.description, options.recipe); });
  const Splits data = load_data_for(world, options, saved, options.init, start.resumes());
  if (saved.description && !keeps_spare_classes(saved, data) &&
      !options.given.contains("--classes"))
    options.description.classes = 0;
  if (data.is_users_own && !start.resumes() && !options.given.contains("--dataset")) {
    options.description.dataset = kOwnData;
  }
  RunRecord record;
  Recipe& recipe = record.recipe;
  Partition parts;
  world.together([&] {
    const bool is_unknown = data.is_stand_in && start.resumes();
    record = start.record(options, is_unknown ? start.data_fingerprint() : fingerprint(data),
                          std::to_string(data.listing), data.was_read_otherwise);
    fit_to_data(record.description, data);
    remember_training_set(record.description.trained_on, data, start.resumes());
    if (teacher)
      teacher->fit_to(
          record.description, data,
          start.resumes() ? record.description.class_order : given_class_order(options));
    if (teacher) record.teacher_sizes = teacher->own_sizes();
    parts = split_for_validation(data, recipe);
    settle_global_batch(recipe, world.size(), static_cast<int>(parts.train.size()));
  });
  require_same_on_all_ranks(world, record.data + "\n" + settings_text(record.description, recipe));

  const Classification classification(record.description, recipe);
  const auto distillation =
      teacher ? std::optional(Distillation(classification, teacher->description())) : std::nullopt;
  const auto prepare = [&](const Replica& replica) {
    if (world.is_root() && !parts.held_out.empty()) {
      note("{} held out for validation", count_of(std::ssize(parts.held_out), "image"));
      if (data.validation.count != 0)
        note("warning: with --val-split, the data's own validation set is not used");
    }
    Loaders loaders = make_loaders(replica, data, std::move(parts), record, options);
    if (teacher) {
      const bool is_tested =
          !start.resumes() && !options.is_trial && teacher->can_be_tested(record.description, data);
      const std::string checksum = teacher->load(replica, is_tested ? loaders.test.get() : nullptr);
      const std::string before = std::exchange(record.teacher, checksum);
      if (start.resumes() && before != checksum) {
        throw SharedError(bad_input(
            "a resume cannot change the teacher: the checkpoint's is {}, and this is {}. Give the "
            "run's --teacher-model-file, or start a new run from the checkpoint's weights with "
            "--init.",
            before.empty() ? "none" : before, checksum));
      }
    }
    return loaders;
  };
  const auto load_init = [&](Model& model) {
    const std::string remark =
        fit_head(saved, record.description, data, options, model.random_state_dict(recipe.seed));
    load_weights(model, saved, record.description, options.init);
    if (!remark.empty()) note("{}", remark);
    tell_input_taken(unstated_input(saved, options), record.description, options.init);
    saved = {};
  };
  train(world, options, time_limit, start,
        {.task = distillation ? *distillation : classification,
         .record = record,
         .samples = std::ssize(parts.train),
         .largest_global_batch = std::min(recipe.global_batch_size, data.train.count),
         .facts = {.images = &data},
         .load_init = load_init,
         .prepare = prepare});
}

}  // namespace ddp

#include "commands/train.h"
#include "config/table.h"
#include "setup/class_matching.h"
#include "setup/inputs.h"
#include "setup/loaders.h"
#include "setup/model_and_data.h"
#include "setup/model_file.h"
#include "setup/teacher.h"
#include "tasks/distillation.h"
#include "tasks/parameters_of.h"
#include "util/log.h"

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
    record = start.record(options, fingerprint(data), std::to_string(data.listing),
                          data.was_read_otherwise);
    fit_to_data(record.description, data);
    if (teacher) teacher->fit_to(record.description, data);
    if (teacher) record.teacher_sizes = teacher->own_sizes();
    settle_global_batch(recipe, world.size(), data.train.count);
  });
  require_same_on_all_ranks(world, record.data + "\n" + settings_text(record.description, recipe));

  const Classification classification(record.description, recipe, data.test);
  const auto distillation =
      teacher ? std::optional(Distillation(classification, teacher->description())) : std::nullopt;
  Run run{record, RunPlan(recipe, data.train.count)};
  const auto prepare = [&](const Replica& replica, RunFolder* /*folder*/) {
    Loaders loaders = make_loaders(replica, data, run, options);
    if (teacher) {
      const std::string checksum =
          teacher->load(replica, start.resumes() ? nullptr : loaders.test.get());
      const std::string before = std::exchange(run.record.teacher, checksum);
      if (start.resumes() && before != checksum) {
        throw SharedError(bad_input(
            "a resume cannot change the teacher: the checkpoint's is {}, and this is {}. Give the "
            "run's --teacher-model-file, or start a new run from the checkpoint's weights with "
            "--init.",
            before.empty() ? "none" : before, checksum));
      }
    }
    if (world.is_root() && run.plan.held_out != 0 && data.validation.count != 0)
      note("warning: with --val-split, the data's own validation set is not used");
    return loaders;
  };
  train(world, options, time_limit, start,
        {distillation ? *distillation : classification, run,
         std::min(recipe.global_batch_size, data.train.count),
         [&](Model& model) {
           load_first_weights(model, std::move(saved), record, data, options.init);
         },
         prepare});
}

}  // namespace ddp

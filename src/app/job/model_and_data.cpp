#include "app/job/model_and_data.h"

#include "app/job/inputs.h"
#include "app/job/model_file.h"
#include "app/job/unseen_test_set.h"
#include "app/model_files/bert_files.h"
#include "app/model_files/vit_weights.h"
#include "app/settings/table.h"
#include "app/tasks/parameters_of.h"
#include "engine/core/log.h"
#include "engine/core/text.h"

namespace ddp {
namespace {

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
  if (options.given.contains("--image-size") && !merged.description.input.empty())
    std::ranges::copy(merged.description.image_size, &merged.description.input[1]);
  return merged.description;
}

bool has_timms_names(const ModelDescription& description) {
  return std::ranges::count(parameters_of(description), "cls_token",
                            &ParameterLayout::Parameter::name) > 0;
}

void take_our_names(SavedModel& saved, const Options& options, const std::string& path) try {
  const ModelDescription& description = options.description;
  if (reads_text(description)) return rename_for_bert(saved.weights);
  if (saved.description && !saved.is_pretrained) return;
  if (has_timms_names(description)) rename_from_hugging_face(saved.weights);
  unwrap_names(saved.weights, description);
  if (!lacks_head(saved.weights, description)) return;
  if (saved.description) saved.description->class_names.clear();
  if (options.command != Command::eval && options.command != Command::predict) return;
  throw bad_input("it has no head, {}weight, to tell classes by. Train one first, with --init",
                  head_prefix(description));
} catch (const Error& error) {
  const bool is_sentence = std::string_view(error.what()).ends_with('.');
  throw bad_input("cannot load {}: {}{}", path, error.what(), is_sentence ? "" : ".");
}

}  // namespace

SavedModel open_model(World& world, Options& options, const std::string& path) {
  SavedModel saved = open_model_file(world, path, options);
  options.description = describe(saved, options);
  world.together([&] {
    if (saved.description && reads_text(*saved.description) != reads_text(options.description)) {
      throw bad_input("{} is a {}, and not a {}. Leave out --model.", printable(path),
                      saved.description->model, options.description.model);
    }
    take_our_names(saved, options, path);
  });
  return saved;
}

Splits load_data_for(World& world, Options& settings, const SavedModel& saved,
                     const std::string& path, bool resumes) {
  Options options = settings;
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
  const bool is_its_data_set = saved.description && !saved.is_pretrained &&
                               saved.description->dataset == options.description.dataset;
  world.on_root([&] {
    if (!resumes && !is_its_data_set)
      refuse_needless_download(options, saved.description ? printable(path) : "");
  });
  Splits data = load_data(world, options);
  const std::vector<int> input = data.train.input();
  const int wanted =
      saved.description ? 0 : channels_of(saved.weights, options.description, input[1] * input[2]);
  // Ranks may have different data, which is found out later. Nodes may have different memory.
  const auto channels = static_cast<int>(world.max(wanted == input[0] ? 0 : wanted));
  options.stream = world.max(data.train.is_streamed ? 1 : 0) != 0;
  // A model's hold-out by position binds only the data that it was trained on.
  const bool binds = saved.description && !saved.is_pretrained &&
                     options.description.hold_out == "position" &&
                     !options.given.contains("--hold-out");
  const auto on_any_rank = [&](bool holds) { return world.max(holds ? 1 : 0) != 0; };
  const bool is_new_data =
      on_any_rank(binds && world.is_root() && is_of_other_data(saved, path, data));
  if (is_new_data) settings.description.hold_out = options.description.hold_out = "name";
  const bool splits_anew =
      is_new_data && (data.holds_out_test_set || options.recipe.val_split != 0);
  if (on_any_rank(channels != 0 || options.stream != data.train.is_streamed || splits_anew)) {
    if (splits_anew && world.is_root())
      note("the data is new to the model, so it is read again to hold samples out by name");
    if (channels != 0) options.description.input = {channels, input[1], input[2]};
    data = {};
    data = load_data(world, options);
  }
  world.on_root([&] {
    if (saved.description && !saved.is_pretrained && !is_new_data)
      require_unseen_test_set(*saved.description, path, data, options);
  });
  if (world.is_root() && wants_own && !data.is_users_own) {
    note(
        "warning: the model was trained on other files than this data set. Name them with "
        "--data_dir");
  }
  return data;
}

}  // namespace ddp

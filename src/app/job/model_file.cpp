#include "app/job/model_file.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "app/data/figure.h"
#include "app/job/pretrained.h"
#include "app/model_files/bert_files.h"
#include "app/model_files/vit_weights.h"
#include "app/output/weights_file.h"
#include "app/settings/table.h"
#include "app/tasks/parameters_of.h"
#include "app/util/strings.h"
#include "engine/core/log.h"

namespace ddp {
namespace {

// A Linear or a Sequential has no name of its own in a file, and is `net` here.
constexpr std::string_view kNet = "net.";

std::string module_of(const std::string& name) { return name.substr(0, name.find('.')); }

// The prefixes under which the weights have the most of these names, and how many that is.
std::pair<Texts, size_t> best_prefixes(const StateDict& weights, const Texts& names) {
  const std::set<std::string> wanted(names.begin(), names.end());
  Texts best;
  size_t most = 0;
  for (const auto& entry : weights) {
    if (!entry.first.ends_with(names[0])) continue;
    const std::string prefix = entry.first.substr(0, entry.first.size() - names[0].size());
    if (!prefix.empty() && !prefix.ends_with('.')) continue;
    size_t count = 0;
    for (auto i = weights.lower_bound(prefix); i != weights.end() && i->first.starts_with(prefix);
         ++i)
      count += wanted.count(i->first.substr(prefix.size()));
    if (count > most) best.clear();
    most = std::max(most, count);
    if (count == most) best.push_back(prefix);
  }
  return {best, most};
}

// Drops what was saved beside the model, such as a loss's weights. A further layer within one of
// the model's own modules stays, so that loading refuses it, and so do those of timm's other ViTs.
void leave_out_other_modules(StateDict& weights, const Model& model, const std::string& path) {
  std::set<std::string> modules{"norm_pre", "reg_token", "dist_token", "attn_pool"};
  for (const auto& entry : model.state_dict()) modules.insert(module_of(entry.first));
  std::vector<std::string> others;
  for (const auto& entry : weights) {
    if (!modules.contains(module_of(entry.first))) others.push_back(entry.first);
  }
  if (others.empty() || others.size() == weights.size()) return;
  for (const std::string& name : others) weights.erase(name);
  const std::span shown(others.data(), std::min<size_t>(others.size(), 20));
  note("warning: left out of {}, as no part of the model: {}{}", path, fmt::join(shown, ", "),
       shown.size() < others.size() ? ", and more" : "");
}

// Rank 0 finds and opens the file, and tells the others its description and its shapes.
SavedModel open_model_file(World& world, const std::string& name, const Settings& settings) {
  using nlohmann::json;
  SavedModel saved;
  std::string summary;
  ModelSource source;
  world.together_patiently([&] {
    if (world.is_root()) source = find_model(name, settings);
  });
  world.on_root([&] {
    for (const std::string& warning : source.warnings) note("warning: {}: {}", name, warning);
    TensorFile file = read_weights(source.weights);
    try {
      if (source.description) {
        // Only a run's model file, and not its config.json, knows the training samples.
        if (const auto own = read_model({{}, file.metadata}).description)
          source.description->trained_on = own->trained_on;
        file.metadata = model_file({}, *source.description).metadata;
      }
      // With a config all tensors are weights, also those named as a checkpoint's other parts.
      saved = read_model({source.description ? StateDict() : file.tensors, file.metadata});
    } catch (const Error& error) {
      throw bad_input("cannot load {}: {}.", source.weights.string(), error.what());
    }
    if (source.description) saved.weights = std::move(file.tensors);
    json shapes = json::object();
    for (const auto& [key, tensor] : saved.weights) shapes[key] = tensor.shape;
    summary = json::array({file.metadata, shapes, source.description.has_value()})
                  .dump(-1, ' ', false, json::error_handler_t::replace);
  });
  world.broadcast(summary);
  const json parts = json::parse(summary);
  if (!world.is_root()) {
    saved = read_model({{}, parts[0].get<Metadata>()});
    for (const auto& [key, shape] : parts[1].items()) shape.get_to(saved.weights[key].shape);
  }
  saved.is_pretrained = parts[2];
  return saved;
}

// What a file says of its model holds, but for what the user has typed.
ModelDescription describe(const SavedModel& saved, const Settings& settings) {
  if (!saved.description) return settings.description;
  Settings merged{*saved.description};
  if (merged.description.hidden.empty()) merged.description.hidden = settings.description.hidden;
  if (settings.trains()) {
    merged.description.dataset = settings.description.dataset;
    merged.description.class_names.clear();
  }
  for (const Setting& setting : all_flags()) {
    if (setting.part == Setting::model && settings.is_given(setting.key))
      setting.set(merged, setting.text(settings));
  }
  if (settings.is_given(Flag::image_size) && !merged.description.input.empty())
    std::ranges::copy(merged.description.image_size, &merged.description.input[1]);
  return merged.description;
}

bool has_timms_names(const ModelDescription& description) {
  return std::ranges::count(parameters_of(description), "cls_token",
                            &ParameterLayout::Parameter::name) > 0;
}

void take_our_names(SavedModel& saved, const Settings& settings, const std::string& path) try {
  const ModelDescription& description = settings.description;
  if (reads_text(description)) return rename_for_bert(saved.weights);
  if (saved.is_ours()) return;
  if (has_timms_names(description)) rename_from_hugging_face(saved.weights);
  unwrap_names(saved.weights, description);
  if (!lacks_head(saved.weights, description)) return;
  if (saved.description) saved.description->class_names.clear();
  if (settings.command != Command::eval && settings.command != Command::predict) return;
  throw bad_input("it has no head, {}weight, to tell classes by. Train one first, with --init",
                  head_prefix(description));
} catch (const Error& error) {
  const bool is_sentence = std::string_view(error.what()).ends_with('.');
  throw bad_input("cannot load {}: {}{}", path, error.what(), is_sentence ? "" : ".");
}

// Those of --image-size, --mean and --std that neither the file nor the flags of `settings` give.
std::vector<Flag> unstated_input(const SavedModel& saved, const Settings& settings) {
  if (saved.description) return {};
  std::vector flags{Flag::image_size, Flag::mean, Flag::std};
  std::erase_if(flags, [&](Flag flag) { return settings.is_given(flag); });
  return flags;
}

}  // namespace

SavedModel open_model(World& world, Settings& settings, const std::string& path) {
  SavedModel saved = open_model_file(world, path, settings);
  settings.description = describe(saved, settings);
  world.together([&] {
    if (saved.description && reads_text(*saved.description) != reads_text(settings.description)) {
      throw bad_input("{} is a {}, and not a {}. Leave out --model.", printable(path),
                      saved.description->model, settings.description.model);
    }
    take_our_names(saved, settings, path);
  });
  return saved;
}

void unwrap_names(StateDict& weights, const ModelDescription& description) {
  const std::string head = head_prefix(description);
  const std::string own(head.starts_with(kNet) ? kNet : "");
  Texts names;  // but for a head that a backbone may lack
  for (const auto& parameter : parameters_of(description)) {
    if (!own.empty() || !parameter.name.starts_with(head))
      names.push_back(parameter.name.substr(own.size()));
  }
  const auto [prefixes, count] = best_prefixes(weights, names);
  if (std::ranges::count(prefixes, own) > 0) return;
  if (prefixes.size() > 1 && count == names.size()) {
    // Each layer of a deeper Sequential has a Linear's names, but a shape of its own.
    const bool are_layers = !own.empty() && weights[prefixes[0] + names[0]].shape !=
                                                weights[prefixes[1] + names[0]].shape;
    if (!are_layers) throw several_copies(prefixes);
  }
  if (prefixes.size() != 1) return;  // loading then says what is missing
  for (auto& [name, tensor] : take_under(prefixes[0], weights)) {
    if (weights.emplace(own + name, std::move(tensor)).second) continue;
    throw bad_input("it has both {} and {}. Save the model alone", prefixes[0] + name, own + name);
  }
}

bool lacks_head(const StateDict& weights, const ModelDescription& description) {
  const std::string head = head_prefix(description);
  // A Sequential that lacks its last index is of another depth.
  return !head.starts_with(kNet) && !weights.contains(head + "weight") &&
         weights.contains(parameters_of(description).front().name);
}

int channels_of(const StateDict& weights, const ModelDescription& description, int area) {
  const auto first = weights.find(parameters_of(description).front().name);
  if (first == weights.end()) return 0;
  const std::vector<int64_t>& shape = first->second.shape;
  for (const int channels : {1, 3}) {
    if (shape.size() > 1 && shape[1] == channels * (shape.size() == 4 ? 1 : area)) return channels;
  }
  return 0;
}

void complete_description(ModelDescription& description, const StateDict& weights) {
  if (description.input.empty()) {
    const bool cifar = description.dataset == "cifar10";
    Ints& input = description.input;
    input = cifar ? Ints{3, 32, 32} : Ints{1, 28, 28};
    std::ranges::copy(description.image_size, &input[1]);
    if (const int channels = channels_of(weights, description, input[1] * input[2]))
      input[0] = channels;
  }
  drop_idle_settings(description);
  if (description.classes != 0) return;
  const auto bias = weights.find(head_prefix(description) + "bias");
  description.classes =
      bias == weights.end() ? 1 : std::clamp<int64_t>(bias->second.size(), 1, kMostClasses);
}

void load_weights(Model& model, SavedModel saved, const ModelDescription& description,
                  const std::string& path, const char* model_flag) {
  StateDict& weights = saved.weights;
  const std::string remark =
      reads_text(description)
          ? ""
          : resample_positions(weights, saved.description ? saved.description->input : Ints(),
                               description.input);
  leave_out_other_modules(weights, model, path);
  try {
    model.load_state_dict(weights);
  } catch (const Error& error) {
    if (!saved.description && path_exists(fs::path(path).replace_filename("config.json"))) {
      throw bad_input(
          "cannot load {}: {}. Name its folder, so that the config.json beside it is read.", path,
          error.what());
    }
    throw bad_input(
        "cannot load {}: {}. Give the {}{} that it was made with; docs/files.md has the names and "
        "shapes.",
        path, error.what(), model_flag,
        reads_text(description)      ? " and the sizes"
        : description.model == "vit" ? ", its sizes, --image-size and --classes"
                                     : ", --hidden, --small-stem, --image-size and --classes");
  }
  if (!remark.empty()) note("{}: {}", path, remark);
  if (const auto name = model.first_not_finite()) {
    throw bad_input("cannot load {}: its {} holds NaN or infinity. Use weights from before that.",
                    path, *name);
  }
}

void fit_to_data(ModelDescription& description, const Splits& data) {
  const std::vector<int> input = data.train.input();
  if (!description.input.empty() && description.input != input) {
    throw bad_input(
        "the model takes images of {} and the data has {}. Check --dataset, --data_dir and "
        "--image-size.",
        fmt::join(description.input, "x"), fmt::join(input, "x"));
  }
  description.input = input;
  if (description.class_names.empty()) description.class_names = data.class_names;
  if (!data.class_names.empty() && description.class_names != data.class_names) {
    throw bad_input(
        "the model's classes are {} and the data's are {}. Check --data_dir; for a new run on "
        "other classes, use --init.",
        description.class_names, data.class_names);
  }
  const int classes = data.classes();
  if (description.classes == 0) description.classes = classes;
  if (description.classes < classes) {
    throw bad_input(
        "the model has {} classes and the labels go up to {}. Check --classes and --data_dir.",
        description.classes, classes - 1);
  }
  description.figure_size = data.is_users_own ? 0 : figure_size(data.train);
  if (description.full_scale == 0) description.full_scale = data.full_scale;
  for (const auto& [flag, values] :
       {std::pair("--mean", description.mean), std::pair("--std", description.std)}) {
    if (values.size() == 1 || std::ssize(values) == input[0]) continue;
    throw bad_input("{} has {} numbers and the images have {}. Give one, or one for each channel.",
                    flag, values.size(), count_of(input[0], "channel"));
  }
  drop_idle_settings(description);
}

void require_stated_input(const SavedModel& saved, const Settings& settings,
                          const ModelDescription& model, const std::string& path, bool is_root) {
  const std::vector<Flag> unstated = unstated_input(saved, settings);
  if (unstated.empty()) return;
  if (is_for_mnist(model) || settings.is_given(Flag::dataset)) {
    if (is_root) tell_input_taken(saved, settings, model, path);
    return;
  }
  throw bad_input(
      "{} does not say how its images are prepared. Give the {} that it was trained with. Most "
      "models of ImageNet take --image-size 224 --crop-pct 0.875 --mean 0.485,0.456,0.406 --std "
      "0.229,0.224,0.225.",
      printable(path), names_of(unstated));
}

void tell_input_taken(const SavedModel& saved, const Settings& settings,
                      const ModelDescription& model, const std::string& path) {
  if (unstated_input(saved, settings).empty()) return;
  const Ints size = model.input.empty() ? model.image_size : Ints{model.input[1], model.input[2]};
  note("{} does not say how its images are prepared, so it takes {} --mean {} --std {}",
       printable(path),
       size.empty() ? "their own size," : fmt::format("--image-size {}", fmt::join(size, "x")),
       fmt::join(model.mean, ","), fmt::join(model.std, ","));
}

}  // namespace ddp

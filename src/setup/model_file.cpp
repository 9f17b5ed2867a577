#include "setup/model_file.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "config/table.h"
#include "data/figure.h"
#include "output/torch_file.h"
#include "setup/pretrained.h"
#include "setup/vit_weights.h"
#include "tasks/parameters_of.h"
#include "util/log.h"

namespace ddp {
namespace {

// A Linear or a Sequential has no name of its own in a file, and is `net` here.
constexpr std::string_view kNet = "net.";

std::string module_of(const std::string& name) { return name.substr(0, name.find('.')); }

TensorFile read_weights(const std::string& path, const OpenFile& file) {
  if (is_safetensors(file)) return read_safetensors(file);
  if (!is_torch_file(file)) {
    throw bad_input("it is {}. Name what torch.save or safetensors' save_file wrote",
                    file.size == 0 ? "empty" : "not a safetensors file, nor one of PyTorch's");
  }
  auto [tensors, remark] = read_torch_file(file);
  if (!remark.empty()) note("{}: {}", path, remark);
  return {std::move(tensors), {}};
}

// Such as a loss's weights, which were saved beside the model's. A further layer within one of the
// model's own modules stays, to be refused.
void leave_out_other_modules(StateDict& weights, const Model& model, const std::string& path) {
  std::set<std::string> modules;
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

}  // namespace

SavedModel open_model_file(World& world, const std::string& name, const Options& options) {
  using nlohmann::json;
  TensorFile file;
  SavedModel saved;
  std::string outline;
  ModelSource source;
  world.together_patiently([&] {
    if (world.is_root()) source = find_model(name, options);
  });
  const bool is_pretrained = world.max(source.description ? 1 : 0) != 0;
  world.on_root([&] {
    for (const std::string& warning : source.warnings) note("warning: {}: {}", name, warning);
    const std::string path = source.weights;
    const OpenFile bytes = open_file(path);
    try {
      file = read_weights(path, bytes);
      if (source.description) {
        // A run's config.json does not tell what its model file does.
        if (file.metadata.contains("description")) {
          if (const auto own = read_model({{}, file.metadata}).description)
            source.description->trained_on = own->trained_on;
        }
        file = model_file(std::move(file.tensors), *source.description);
      }
      saved = read_model(file);
    } catch (const Error& error) {
      throw bad_input("cannot load {}: {}.", path, error.what());
    }
    json shapes = json::object();
    for (const auto& [key, tensor] : saved.weights) shapes[key] = tensor.shape;
    outline =
        json::array({file.metadata, shapes}).dump(-1, ' ', false, json::error_handler_t::replace);
  });
  world.broadcast(outline);
  if (!world.is_root()) {
    const json parts = json::parse(outline);
    parts[0].get_to(file.metadata);
    for (const auto& [key, shape] : parts[1].items()) shape.get_to(file.tensors[key].shape);
    saved = read_model(std::move(file));
  }
  saved.is_pretrained = is_pretrained;
  return saved;
}

void unwrap_names(StateDict& weights, const ModelDescription& description) {
  const bool is_net = head_prefix(description).starts_with(kNet);
  std::vector<std::string> anchors;
  for (const auto& parameter : parameters_of(description)) {
    anchors.push_back(parameter.name.substr(is_net ? kNet.size() : 0));
  }
  std::vector<std::string> prefixes;
  for (const auto& entry : weights) {
    if (!entry.first.ends_with(anchors[0])) continue;
    const std::string prefix = entry.first.substr(0, entry.first.size() - anchors[0].size());
    const auto is_there = [&](const std::string& name) { return weights.contains(prefix + name); };
    if ((prefix.empty() || prefix.ends_with('.')) && std::ranges::all_of(anchors, is_there))
      prefixes.push_back(prefix);
  }
  if (prefixes.size() != 1) return;  // loading then says what is missing
  put_under(std::string(is_net ? kNet : ""), take_under(prefixes[0], weights), weights);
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
    std::vector<int>& input = description.input =
        cifar ? std::vector{3, 32, 32} : std::vector{1, 28, 28};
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
    throw bad_input(
        "cannot load {}: {}. Give the {}{} that it was made with; docs/files.md has the names and "
        "shapes.",
        path, error.what(), model_flag,
        reads_text(description)      ? " and the sizes"
        : description.model == "vit" ? ", its sizes, --image-size and --classes"
                                     : ", --hidden, --small-stem, --image-size and --classes");
  }
  if (!remark.empty()) note("{}: {}", path, remark);
  if (const auto name = first_not_finite(model.state_dict())) {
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
  // A model of --init has been trained on its own samples too.
  if (description.trained_on.find(data.training_digests) == std::string::npos) {
    constexpr size_t kLongest = 128 * 17;  // digests, with their blanks
    description.trained_on =
        (data.training_digests + ' ' + description.trained_on).substr(0, kLongest);
  }
  if (description.full_scale == 0) description.full_scale = data.full_scale;
  for (const auto& [flag, values] :
       {std::pair("--mean", description.mean), std::pair("--std", description.std)}) {
    if (values.size() == 1 || std::ssize(values) == input[0]) continue;
    throw bad_input("{} has {} numbers and the images have {}. Give one, or one for each channel.",
                    flag, values.size(), count_of(input[0], "channel"));
  }
  drop_idle_settings(description);
}

}  // namespace ddp

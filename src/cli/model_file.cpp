#include "cli/model_file.h"

#include <algorithm>

#include "data/figure.h"
#include "util/log.h"

namespace ddp {

SavedModel load_model_file(World& world, const std::string& path) {
  std::string bytes;
  world.on_root([&] {
    bytes = read_file(path);
    refuse_pickle(bytes, path);
  });
  world.broadcast(bytes);
  SavedModel saved;
  world.together([&] {
    try {
      saved = read_model(decode_safetensors(bytes));
      if (const auto name = first_not_finite(saved.weights)) {
        throw bad_input("its {} holds NaN or infinity. Use weights from before that", *name);
      }
    } catch (const Error& error) {
      throw bad_input("cannot load {}: {}.", path, error.what());
    }
  });
  return saved;
}

void load_weights(Model& model, Tensors weights, const std::string& path) {
  try {
    model.load_state_dict(std::move(weights));
  } catch (const Error& error) {
    throw bad_input(
        "cannot load {}: {}. Give the --model, --hidden, --small-stem and --classes that it was "
        "made with; "
        "docs/files.md has the names and shapes.",
        path, error.what());
  }
}

void complete_description(ModelDescription& description, const Tensors& weights) {
  if (description.input.empty()) {
    const bool cifar = description.dataset == "cifar10";
    description.input = cifar ? std::vector{3, 32, 32} : std::vector{1, 28, 28};
    std::ranges::copy(description.image_size, &description.input[1]);
    description.figure_size = description.dataset == "mnist" ? kMnistFigureSize : 0;
  }
  if (description.model != "mlp") description.hidden.clear();
  if (description.classes != 0) return;
  description.classes = 1;
  const auto head =
      weights.find(dense_layers(model_spec_of(description, {})).back().name + ".bias");
  if (head != weights.end()) description.classes = std::max<int>(head->second.values.size(), 1);
}

void renumber_classes(Splits& data, const ModelDescription& description) {
  std::map<std::string, int32_t> numbers;
  for (int c = 0; c < description.classes && !data.class_names.empty(); ++c)
    numbers[description.name_of(c)] = c;
  const auto is_known = [&](const std::string& name) { return numbers.contains(name); };
  if (numbers.empty() || !std::ranges::all_of(data.class_names, is_known)) return;
  std::vector<int32_t> labels(data.test.labels.get(), data.test.labels.get() + data.test.count);
  for (int32_t& label : labels) label = numbers[data.class_names[label]];
  data.test.set_labels(std::move(labels));
  data.class_names = description.class_names;
}

ModelSpec fit_to_data(ModelDescription& description, const Recipe& recipe, const Splits& data) {
  const std::vector<int> input{data.train.channels, data.train.height, data.train.width};
  if (!description.input.empty() && description.input != input) {
    throw bad_input(
        "the model takes images of {} and the data has {}. Check --dataset, --data_dir and "
        "--image-size.",
        fmt::join(description.input, "x"), fmt::join(input, "x"));
  }
  description.input = input;
  const int classes = std::max(data.train.classes, data.test.classes);
  if (description.classes == 0) description.classes = classes;
  if (description.classes < classes) {
    throw bad_input(
        "the model has {} classes and the labels go up to {}. Check --classes and --data_dir.",
        description.classes, classes - 1);
  }
  if (description.class_names.empty()) description.class_names = data.class_names;
  if (!data.class_names.empty() && description.class_names != data.class_names) {
    throw bad_input("the model's classes are {} and the data's are {}. Check --data_dir.",
                    description.class_names, data.class_names);
  }
  description.figure_size = figure_size(data.train);
  if (description.full_scale == 0) description.full_scale = data.full_scale;
  for (const auto& [flag, values] :
       {std::pair("--mean", description.mean), std::pair("--std", description.deviation)}) {
    if (values.size() == 1 || std::ssize(values) == input[0]) continue;
    throw bad_input("{} has {} numbers and the images have {}. Give one, or one for each channel.",
                    flag, values.size(), count_of(input[0], "channel"));
  }
  if (description.model != "mlp") description.hidden.clear();
  if (description.model != "resnet18") description.small_stem = false;
  return model_spec_of(description, recipe);
}

}  // namespace ddp

#include "cli/inputs.h"

#include <libdeflate.h>
#include <sys/stat.h>

#include <algorithm>
#include <sstream>

#include "cli/node_data.h"
#include "data/figure.h"
#include "data/synthetic.h"
#include "util/log.h"

namespace ddp {
namespace {

// One rank at a time downloads, and then all look again: those that share its folder are served.
void download_where_missing(World& world, const DataSource& source) {
  for (int turn = 0;;) {
    const bool lacking = world.rank() >= turn && source.needs_download();
    const int lowest =
        world.size() - static_cast<int>(world.max(lacking ? world.size() - world.rank() : 0));
    if (lowest == world.size()) return;
    world.together_patiently([&] {
      if (world.rank() == lowest) source.download();
    });
    turn = lowest + 1;
  }
}

uint32_t crc_of(const Dataset& data, uint32_t crc) {
  crc = libdeflate_crc32(crc, data.pixels.get(), data.pixel_count());
  return libdeflate_crc32(crc, data.labels.get(), data.count * sizeof(int32_t));
}

}  // namespace

DataSource data_source(const Options& options) {
  const std::string& name = options.description.dataset;
  const auto known = catalogue();
  if (!known.contains(name)) {
    throw SharedError(
        bad_input("there is no data set named '{}'. Choose one with --dataset.", name));
  }
  CatalogueEntry entry = known.at(name);
  if (!options.mirrors.empty()) entry.mirrors = options.mirrors;
  return {options.data_dir,
          name,
          entry,
          {options.description.image_size, options.label_column, options.subset,
           options.command == Command::eval}};
}

Splits load_data(World& world, const Options& options) {
  const ModelDescription& description = options.description;
  Splits data;
  if (description.dataset == kSynthetic) {
    data = load_once_a_node(world, kSynthetic, synthetic_data);
    data.remarks = {"data: synthetic, of MNIST's shape"};
  } else {
    const DataSource source = data_source(options);
    download_where_missing(world, source);
    struct stat folder {};
    stat(options.data_dir.c_str(), &folder);
    const std::string identity =
        fmt::format("{} {} {} {} {}", folder.st_dev, folder.st_ino, description.image_size,
                    options.label_column, options.subset);
    data = load_once_a_node(world, identity, [&] { return source.load(); });
  }
  for (const std::string& remark : data.remarks) {
    if (world.is_root()) note("{}", remark);
  }
  return data;
}

std::string fingerprint(const Splits& data) {
  return fmt::format("{}+{} images, crc32 {:08x}", data.train.count, data.test.count,
                     crc_of(data.test, crc_of(data.train, 0)));
}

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

void require_same_on_all_ranks(World& world, const std::string& lines) {
  std::string roots_lines = lines;
  world.broadcast(roots_lines);
  world.together([&] {
    std::istringstream own(lines);
    std::istringstream roots(roots_lines);
    for (std::string here, there; std::getline(own, here) && std::getline(roots, there);) {
      if (here == there) continue;
      throw bad_input(
          "it has {} where rank 0 has {}. Give all ranks the same program, flags and data.", here,
          there);
    }
  });
}

}  // namespace ddp

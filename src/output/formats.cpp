#include "output/formats.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "util/error.h"

namespace ddp {

using nlohmann::json;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ModelDescription, model, hidden, classes, input, dataset, mean,
                                   deviation)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Recipe, optimizer, lr, momentum, weight_decay, batch_size,
                                   global_batch_size, epochs, max_steps, seed, shuffle, precision,
                                   nesterov, betas, eps, clip_grad, schedule, warmup_steps,
                                   warmup_epochs, min_lr, loss, label_smoothing, dropout, drop_last,
                                   val_split)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(EpochMetrics, epoch, step, train_loss, test_loss, test_accuracy,
                                   lr, world_size, device, samples_per_second, train_seconds)

namespace {

constexpr const char* kFormatVersion = "1";
constexpr const char* kOptimizerPrefix = "optimizer.";

ModelDescription parse_description(const std::string& text) {
  const auto damaged = [] { return bad_input("its description is damaged. Use a sound copy"); };
  ModelDescription description;
  try {
    json::parse(text).get_to(description);
  } catch (const json::exception&) {
    throw damaged();
  }
  const auto positive = [](auto value) { return value > 0; };
  if ((description.model != "linear" && description.model != "mlp") || description.classes < 1 ||
      !std::ranges::all_of(description.hidden, positive) || description.input.size() != 3 ||
      description.mean.size() != 1 || description.deviation.size() != 1 ||
      !positive(description.deviation[0])) {
    throw damaged();
  }
  return description;
}

void add_evaluation(json& line, const std::string& name, const std::optional<Evaluation>& result) {
  if (result) line.update({{name + "_loss", result->loss}, {name + "_accuracy", result->accuracy}});
}

// Earlier releases wrote fewer fields.
Recipe parse_recipe(const std::string& text) {
  json fields = Recipe();
  fields.update(json::parse(text));
  return fields.get<Recipe>();
}

std::vector<EpochMetrics> parse_metrics(const std::string& text) {
  std::vector<EpochMetrics> metrics;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    const json fields = json::parse(line);
    metrics.push_back(fields.get<EpochMetrics>());
    if (!fields.contains("val_loss")) continue;
    metrics.back().validation = {fields.at("val_loss").get<double>(),
                                 fields.at("val_accuracy").get<double>()};
  }
  return metrics;
}

// The length of what all names start with, up to a dot.
size_t common_prefix(const Tensors& tensors) {
  if (tensors.empty()) return 0;
  const std::string& first = tensors.begin()->first;  // sorted, so the last differs from it soonest
  const auto differs = std::ranges::mismatch(first, tensors.rbegin()->first).in1;
  return std::string(first.begin(), differs).rfind('.') + 1;
}

// DistributedDataParallel, torch.compile and the user's own modules each put a prefix before the
// names. What is left of a Linear's or a Sequential's, such as 0.weight, belongs to `net`.
Tensors without_wrappers(Tensors weights) {
  const size_t prefix = common_prefix(weights);
  Tensors bare;
  for (auto& tensor : weights) {
    const std::string name = tensor.first.substr(prefix);
    const bool of_net = name == "weight" || name == "bias" || (name[0] >= '0' && name[0] <= '9');
    bare[of_net ? "net." + name : name] = std::move(tensor.second);
  }
  return bare;
}

}  // namespace

std::string metrics_lines(const std::vector<EpochMetrics>& metrics) {
  std::string lines;
  for (const EpochMetrics& epoch : metrics) {
    json line = epoch;
    add_evaluation(line, "val", epoch.validation);
    lines += line.dump() + '\n';
  }
  return lines;
}

std::string step_line(const StepMetrics& metrics) {
  json line{{"epoch", metrics.epoch},
            {"step", metrics.step},
            {"train_loss", metrics.train_loss},
            {"lr", metrics.lr}};
  add_evaluation(line, "test", metrics.test);
  add_evaluation(line, "val", metrics.validation);
  return line.dump() + '\n';
}

std::string settings_text(const ModelDescription& description, const Recipe& recipe) {
  json settings = description;
  settings.update(json(recipe));
  return settings.dump(/*indent=*/0);
}

TensorFile model_file(Tensors weights, const ModelDescription& description) {
  return {std::move(weights),
          {{"format", "pt"},
           {"format_version", kFormatVersion},
           {"description", json(description).dump()}}};
}

TensorFile checkpoint_file(Tensors weights, const Tensors& optimizer, const RunRecord& record,
                           int64_t epoch, const StepState& state) {
  TensorFile file = model_file(std::move(weights), record.description);
  for (const auto& [name, tensor] : optimizer) file.tensors[kOptimizerPrefix + name] = tensor;
  const json progress{{"epoch", epoch},
                      {"step", state.step},
                      {"position", state.position},
                      {"loss_sum", state.loss_sum}};
  file.metadata["recipe"] = json(record.recipe).dump();
  file.metadata["data"] = record.data;
  file.metadata["progress"] = progress.dump();
  file.metadata["metrics"] = metrics_lines(record.metrics);
  return file;
}

SavedModel read_model(TensorFile file) {
  SavedModel saved{std::move(file.tensors), std::nullopt};
  const auto version = file.metadata.find("format_version");
  if (version == file.metadata.end()) return {without_wrappers(std::move(saved.weights)), {}};
  if (version->second != kFormatVersion) {
    throw bad_input("it has format version {}, and this ddp_mnist reads {}. Use a newer ddp_mnist",
                    version->second, kFormatVersion);
  }
  saved.description = parse_description(file.metadata["description"]);
  std::erase_if(saved.weights,
                [](const auto& tensor) { return tensor.first.starts_with(kOptimizerPrefix); });
  return saved;
}

RunRecord read_record(const TensorFile& file) {
  const auto text = [&](const char* key) {
    if (!file.metadata.contains(key)) throw bad_input("it has no {}. Use a checkpoint", key);
    return file.metadata.at(key);
  };
  try {
    return {parse_description(text("description")), parse_recipe(text("recipe")), text("data"),
            parse_metrics(text("metrics"))};
  } catch (const json::exception&) {
    throw bad_input("its recipe or its metrics are damaged. Use a sound copy");
  }
}

}  // namespace ddp

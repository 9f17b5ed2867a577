#include "output/formats.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <sstream>

#include "build_info.h"
#include "data/figure.h"
#include "util/error.h"

namespace ddp {

using nlohmann::json;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ModelDescription, model, hidden, classes, input, dataset, mean,
                                   deviation, small_stem, image_size, class_names, figure_size,
                                   full_scale, class_order)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Recipe, optimizer, lr, momentum, weight_decay, batch_size,
                                   global_batch_size, epochs, max_steps, seed, shuffle, precision,
                                   nesterov, betas, eps, clip_grad, schedule, warmup_steps,
                                   warmup_epochs, min_lr, loss, label_smoothing, dropout, drop_last,
                                   val_split, augment)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(EpochMetrics, epoch, step, train_loss, test_loss, test_accuracy,
                                   lr, world_size, device, samples_per_second, train_seconds)

namespace {

constexpr const char* kFormatVersion = "1";
constexpr const char* kOptimizerPrefix = "optimizer.";
constexpr const char* kBestPrefix = "best.";

ModelDescription parse_description(const std::string& text) {
  const auto damaged = [] { return bad_input("its description is damaged. Use a sound copy"); };
  ModelDescription description;
  try {
    json fields = json::parse(text);
    // Earlier releases did not write these.
    const bool of_mnist = fields.at("dataset") == "mnist" && fields.at("input") == json{1, 28, 28};
    fields.emplace("small_stem", false);
    fields.emplace("image_size", json::array());
    fields.emplace("class_names", json::array());
    fields.emplace("figure_size", of_mnist ? kMnistFigureSize : 0);
    fields.emplace("full_scale", 0);
    fields.emplace("class_order", "natural");
    fields.get_to(description);
  } catch (const json::exception&) {
    throw damaged();
  }
  const auto positive = [](auto value) { return value > 0; };
  const auto is_size = [&](const std::vector<int>& extents) {
    return std::ranges::all_of(extents, positive) &&
           std::accumulate(extents.begin(), extents.end(), 1.0, std::multiplies()) <= kMostFeatures;
  };
  const auto per_channel = [&](const std::vector<double>& values) {
    return values.size() == 1 || (!values.empty() && std::ssize(values) == description.input[0]);
  };
  if (std::ranges::count(model_names(), description.model) == 0 || description.classes < 1 ||
      description.classes > kMostClasses || description.full_scale < 0 ||
      !std::ranges::all_of(description.hidden, positive) || description.input.size() != 3 ||
      !is_size(description.input) || !is_size(description.image_size) ||
      (!description.image_size.empty() && description.image_size.size() != 2) ||
      !(description.figure_size >= 0 && description.figure_size <= 1) ||
      !per_channel(description.mean) || !per_channel(description.deviation) ||
      !std::ranges::all_of(description.deviation, positive)) {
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

RunProgress parse_progress(const std::string& text) {
  const json fields = json::parse(text);
  return {.epoch = fields.at("epoch"),
          .state = {.step = fields.at("step"),
                    .loss_sum = fields.at("loss_sum"),
                    .position = fields.at("position"),
                    .step_loss = fields.value("step_loss", 0.0F)},
          .train_seconds = fields.value("train_seconds", 0.0),
          .line_is_due = fields.value("line_is_due", false)};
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

}  // namespace

std::string metrics_lines(std::span<const EpochMetrics> metrics) {
  std::string lines;
  for (const EpochMetrics& epoch : metrics) {
    json line = epoch;
    add_evaluation(line, "val", epoch.validation);
    lines += line.dump() + '\n';
  }
  return lines;
}

std::string epoch_line(const EpochMetrics& metrics) {
  const auto& validation = metrics.validation;
  return fmt::format(
      "Epoch {}, Loss: {:.4f}, Test accuracy: {:.4f}{}, {:.0f} samples/s", metrics.epoch,
      metrics.train_loss, metrics.test_accuracy,
      validation ? fmt::format(", Validation accuracy: {:.4f}", validation->accuracy) : "",
      metrics.samples_per_second);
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

std::string step_lines_until(const std::string& lines, int64_t step) {
  size_t kept = 0;
  for (size_t end = 0; (end = lines.find('\n', kept)) != std::string::npos; kept = end + 1) {
    const json line = json::parse(lines.substr(kept, end - kept), nullptr, false);
    if (!line.contains("step") || line["step"] > step) break;
  }
  return lines.substr(0, kept);
}

std::map<std::string, std::string> settings_by_flag(const ModelDescription& description,
                                                    const Recipe& recipe) {
  json settings = description;
  settings.update(json(recipe));
  settings.update({{"std", description.deviation}, {"no_shuffle", !recipe.shuffle}});
  for (const char* no_flag :
       {"deviation", "shuffle", "input", "class_names", "figure_size", "full_scale"})
    settings.erase(no_flag);
  std::map<std::string, std::string> by_flag;
  for (const auto& [key, value] : settings.items()) {
    std::string flag = "--" + key;
    std::ranges::replace(flag, '_', '-');
    by_flag[flag] = value.dump();
  }
  return by_flag;
}

std::string settings_text(const ModelDescription& description, const Recipe& recipe) {
  std::string text = fmt::format("images of {}", fmt::join(description.input, "x"));
  for (const auto& [flag, value] : settings_by_flag(description, recipe)) {
    text += fmt::format("\n{} {}", flag, value);
  }
  return text;
}

TensorFile model_file(StateDict weights, const ModelDescription& description) {
  return {std::move(weights),
          {{"format", "pt"},
           {"format_version", kFormatVersion},
           {"description", json(description).dump()}}};
}

TensorFile checkpoint_file(Checkpoint checkpoint) {
  const RunRecord& record = checkpoint.record;
  const RunProgress& progress = checkpoint.progress;
  const std::optional<StateDict>& best = checkpoint.best;
  const bool best_is_latest = checkpoint.best_is_latest;
  TensorFile file = model_file(std::move(checkpoint.weights), record.description);
  put_under(kOptimizerPrefix, checkpoint.optimizer, file.tensors);
  if (best && !best_is_latest) put_under(kBestPrefix, *best, file.tensors);
  const json fields{{"epoch", progress.epoch},
                    {"step", progress.state.step},
                    {"position", progress.state.position},
                    {"loss_sum", progress.state.loss_sum},
                    {"step_loss", progress.state.step_loss},
                    {"train_seconds", progress.train_seconds},
                    {"line_is_due", progress.line_is_due}};
  if (best) file.metadata["best"] = best_is_latest ? "latest" : "apart";
  file.metadata["recipe"] = json(record.recipe).dump();
  file.metadata["data"] = record.data;
  file.metadata["init"] = record.init;
  file.metadata["job"] = record.job;
  file.metadata["agents"] = record.agents;
  file.metadata["version"] = kVersion;
  file.metadata["progress"] = fields.dump();
  file.metadata["metrics"] = metrics_lines(record.metrics);
  return file;
}

SavedModel read_model(TensorFile file) {
  SavedModel saved{std::move(file.tensors), std::nullopt};
  const auto version = file.metadata.find("format_version");
  if (version == file.metadata.end()) return saved;
  if (version->second != kFormatVersion) {
    throw bad_input("it has format version {}, and this ddp_mnist reads {}. Use a newer ddp_mnist",
                    version->second, kFormatVersion);
  }
  saved.description = parse_description(file.metadata["description"]);
  for (const char* prefix : {kOptimizerPrefix, kBestPrefix}) take_under(prefix, saved.weights);
  return saved;
}

Checkpoint read_checkpoint(TensorFile file) {
  std::map<std::string, std::string> metadata = file.metadata;
  for (const char* key : {"format_version", "recipe", "progress", "metrics", "data"}) {
    if (!metadata.contains(key)) {
      throw bad_input("it is no checkpoint. Name one, or use --init to start from these weights");
    }
  }
  Checkpoint checkpoint;
  checkpoint.optimizer = take_under(kOptimizerPrefix, file.tensors);
  if (metadata["best"] == "apart") checkpoint.best = take_under(kBestPrefix, file.tensors);
  checkpoint.weights = read_model(std::move(file)).weights;
  checkpoint.best_is_latest = metadata["best"] == "latest";
  if (checkpoint.best_is_latest) checkpoint.best = checkpoint.weights;
  checkpoint.is_of_old_readers = !metadata.contains("version");

  const auto damaged = [] { return bad_input("its record is damaged. Use a sound copy"); };
  try {
    checkpoint.record = {parse_description(metadata["description"]),
                         parse_recipe(metadata["recipe"]),
                         metadata["data"],
                         parse_metrics(metadata["metrics"]),
                         metadata["init"],
                         metadata["job"],
                         metadata["agents"]};
    checkpoint.progress = parse_progress(metadata["progress"]);
  } catch (const json::exception&) {
    throw damaged();
  }
  const Recipe& recipe = checkpoint.record.recipe;
  const StepState& state = checkpoint.progress.state;
  if (std::min(recipe.batch_size, recipe.global_batch_size) < 1 || state.step < 1 ||
      state.position < 0 || !(recipe.val_split >= 0 && recipe.val_split < 1)) {
    throw damaged();
  }
  if (checkpoint.record.metrics.empty()) checkpoint.best.emplace();
  return checkpoint;
}

bool is_newer_format(const OpenFile& file) {
  const std::string version = peek_metadata(file)["format_version"];
  return std::strtol(version.c_str(), nullptr, 10) > std::stol(kFormatVersion);
}

}  // namespace ddp

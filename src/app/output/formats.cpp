#include "app/output/formats.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <sstream>

#include "app/data/figure.h"
#include "app/settings/table.h"
#include "build_info.h"
#include "engine/core/json.h"

namespace ddp {

using nlohmann::json;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(EpochMetrics, epoch, step, train_loss, test_loss, test_accuracy,
                                   lr, world_size, device, samples_per_second, train_seconds)

namespace {

constexpr const char* kFormatVersion = "1";
constexpr const char* kOptimizerPrefix = "optimizer.";
constexpr const char* kBestPrefix = "best.";
constexpr const char* kAveragePrefix = "ema.";

json json_of(const Setting& setting) {
  return std::visit([](const auto* field) { return json(*field); }, setting.value);
}

// Two keys of the format differ from their fields.
std::string settings_json(Options options, Setting::Part part) {
  json fields;
  for (const Setting& setting : settings_of(options)) {
    if (setting.part == part) fields[setting.name] = json_of(setting);
  }
  if (fields.erase("std") > 0) fields["deviation"] = options.description.std;
  if (fields.erase("no_shuffle") > 0) fields["shuffle"] = !options.recipe.no_shuffle;
  return fields.dump();
}

// Earlier releases wrote fewer fields.
Options parse_settings(json fields, Setting::Part part) {
  fields["no_shuffle"] = !fields.value("shuffle", true);
  fields.emplace("hold_out", "position");
  fields.emplace("freezes_within_numbers", !fields.value("freeze", "").empty());
  if (part == Setting::model) fields["std"] = fields.at("deviation");
  Options options;
  for (const Setting& setting : settings_of(options)) {
    if (setting.part != part || !fields.contains(setting.name)) continue;
    std::visit([&](auto* field) { fields[setting.name].get_to(*field); }, setting.value);
  }
  return options;
}

ModelDescription parse_description(const std::string& text) {
  const auto damaged = [] { return bad_input("its description is damaged. Use a valid copy"); };
  ModelDescription description;
  try {
    json fields = parse_json(text);
    const bool of_mnist = fields.at("dataset") == "mnist" && fields.at("input") == json{1, 28, 28};
    fields.emplace("figure_size", of_mnist ? kMnistFigureSize : 0);
    for (const char* key : {"model", "hidden", "mean"}) {
      if (!fields.contains(key)) throw damaged();
    }
    Options parsed = parse_settings(fields, Setting::model);
    description = parsed.description;
    // A transformer's sizes are each not given, or what its flag accepts.
    for (const Setting& setting : flags_of(parsed)) {
      const bool is_size =
          !only_for(setting.flag(), "linear").empty() && setting.flag() != "--hidden";
      if (is_size && !setting.has_value() && setting.text() != "0" && !setting.text().empty())
        throw damaged();
    }
  } catch (const json::exception&) {
    throw damaged();
  }
  if (reads_text(description)) return description;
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
      !(description.crop_pct == 0 || (description.crop_pct >= 0.1 && description.crop_pct <= 1)) ||
      !per_channel(description.mean) || !per_channel(description.std) ||
      !std::ranges::all_of(description.std, positive)) {
    throw damaged();
  }
  return description;
}

void add_evaluation(json& line, const std::string& name, const std::optional<Evaluation>& result) {
  if (result) line.update({{name + "_loss", result->loss}, {name + "_accuracy", result->accuracy}});
  if (result && result->top5) line[name + "_top5"] = *result->top5;
}

std::optional<double> number_if_any(const json& fields, const char* key) {
  return fields.contains(key) ? std::optional(fields[key].get<double>()) : std::nullopt;
}

RunProgress parse_progress(const std::string& text) {
  const json fields = parse_json(text);
  return {.epoch = fields.at("epoch"),
          .state = {.step = fields.at("step"),
                    .loss_sum = fields.at("loss_sum"),
                    .position = fields.at("position"),
                    .step_loss = fields.value("step_loss", 0.0F),
                    .step_terms = {fields.value("step_apart", 0.0F)},
                    .term_sums = {fields.value("apart_sum", 0.0)}},
          .train_seconds = fields.value("train_seconds", 0.0),
          .line_is_due = fields.value("line_is_due", false),
          .data_wait_seconds = fields.value("data_wait_seconds", 0.0)};
}

std::vector<EpochMetrics> parse_metrics(const std::string& text) {
  std::vector<EpochMetrics> metrics;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    json fields = parse_json(line);
    if (fields.at("test_loss").is_null()) fields["test_loss"] = fields["test_accuracy"] = NAN;
    metrics.push_back(fields.get<EpochMetrics>());
    for (const auto& [name, value] : fields.items()) {
      if (name.ends_with("_loss") && name != "train_loss" && name != "test_loss" &&
          name != "val_loss")
        metrics.back().terms[name] = value;
    }
    metrics.back().test_top5 = number_if_any(fields, "test_top5");
    metrics.back().data_wait_seconds = number_if_any(fields, "data_wait_seconds");
    if (!fields.contains("val_loss")) continue;
    metrics.back().validation = {fields.at("val_loss").get<double>(),
                                 fields.at("val_accuracy").get<double>(),
                                 number_if_any(fields, "val_top5")};
  }
  return metrics;
}

// Other tools write a format_version too, but no description in JSON beside it.
std::optional<std::string> own_format_version(Metadata metadata) {
  const bool is_own =
      metadata.contains("format_version") && metadata["description"].starts_with('{');
  return is_own ? std::optional(metadata["format_version"]) : std::nullopt;
}

}  // namespace

std::string metrics_lines(std::span<const EpochMetrics> metrics) {
  std::string lines;
  for (const EpochMetrics& epoch : metrics) {
    json line = epoch;
    line.update(epoch.terms);
    add_evaluation(line, "val", epoch.validation);
    if (epoch.test_top5) line["test_top5"] = *epoch.test_top5;
    if (epoch.data_wait_seconds) line["data_wait_seconds"] = *epoch.data_wait_seconds;
    lines += line.dump() + '\n';
  }
  return lines;
}

std::string terms_text(const LossTerms& terms) {
  std::string text;
  for (const auto& [name, loss] : terms) text += fmt::format(", {}: {:.4f}", name, loss);
  return text;
}

std::string epoch_line(const EpochMetrics& metrics) {
  if (!metrics.terms.empty()) {
    return fmt::format("Step {}, Loss: {:.4f}{}{}, {:.1f} samples/s", metrics.step,
                       metrics.train_loss, terms_text(metrics.terms),
                       std::isnan(metrics.test_accuracy)
                           ? ""
                           : fmt::format(", Test accuracy: {:.4f}", metrics.test_accuracy),
                       metrics.samples_per_second);
  }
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
  line.update(metrics.terms);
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
  Options options{description, recipe};
  std::map<std::string, std::string> by_flag;
  for (const Setting& setting : flags_of(options)) {
    if (setting.part != Setting::run) by_flag[setting.flag()] = json_of(setting).dump();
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
           {"description", settings_json({description}, Setting::model)}}};
}

TensorFile checkpoint_file(Checkpoint checkpoint) {
  const RunRecord& record = checkpoint.record;
  const RunProgress& progress = checkpoint.progress;
  const std::optional<StateDict>& best = checkpoint.best;
  const bool best_is_latest = checkpoint.best_is_latest;
  TensorFile file = model_file(std::move(checkpoint.weights), record.description);
  put_under(kOptimizerPrefix, checkpoint.optimizer, file.tensors);
  put_under(kAveragePrefix, checkpoint.average, file.tensors);
  if (best && !best_is_latest) put_under(kBestPrefix, *best, file.tensors);
  const json fields{{"epoch", progress.epoch},
                    {"step", progress.state.step},
                    {"position", progress.state.position},
                    {"loss_sum", progress.state.loss_sum},
                    {"step_loss", progress.state.step_loss},
                    {"step_apart", progress.state.step_terms[0]},
                    {"apart_sum", progress.state.term_sums[0]},
                    {"train_seconds", progress.train_seconds},
                    {"data_wait_seconds", progress.data_wait_seconds},
                    {"line_is_due", progress.line_is_due}};
  if (best) file.metadata["best"] = best_is_latest ? "latest" : "apart";
  file.metadata["recipe"] = settings_json({.recipe = record.recipe}, Setting::recipe);
  file.metadata["data"] = record.data;
  file.metadata["init"] = record.init;
  file.metadata["job"] = record.job;
  file.metadata["agents"] = record.agents;
  file.metadata["listing"] = record.listing;
  file.metadata["teacher"] = record.teacher;
  file.metadata["teacher_sizes"] = json(record.teacher_sizes).dump();
  file.metadata["arithmetic"] = record.arithmetic;
  file.metadata["vocab_file"] = record.vocab_file;
  file.metadata["derived"] = json(record.derived).dump();
  file.metadata["version"] = kVersion;
  file.metadata["progress"] = fields.dump();
  file.metadata["metrics"] = metrics_lines(record.metrics);
  return file;
}

SavedModel read_model(TensorFile file) {
  SavedModel saved{std::move(file.tensors), std::nullopt};
  const std::optional<std::string> version = own_format_version(file.metadata);
  if (!version) return saved;
  if (*version != kFormatVersion) {
    throw bad_input("it has format version {}, and this ddp_mnist reads {}. Use a newer ddp_mnist",
                    *version, kFormatVersion);
  }
  saved.description = parse_description(file.metadata["description"]);
  for (const char* prefix : {kOptimizerPrefix, kBestPrefix}) take_under(prefix, saved.weights);
  if (StateDict average = take_under(kAveragePrefix, saved.weights); !average.empty())
    saved.weights = std::move(average);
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
  checkpoint.average = take_under(kAveragePrefix, file.tensors);
  if (metadata["best"] == "apart") checkpoint.best = take_under(kBestPrefix, file.tensors);
  checkpoint.weights = read_model(std::move(file)).weights;
  checkpoint.best_is_latest = metadata["best"] == "latest";
  if (checkpoint.best_is_latest) checkpoint.best = checkpoint.result();
  checkpoint.is_of_old_readers = !metadata.contains("version");

  const auto damaged = [] { return bad_input("its record is damaged. Use a valid copy"); };
  try {
    checkpoint.record = {parse_description(metadata["description"]),
                         parse_settings(parse_json(metadata["recipe"]), Setting::recipe).recipe,
                         metadata["data"],
                         parse_metrics(metadata["metrics"]),
                         metadata["init"],
                         metadata["job"],
                         metadata["agents"],
                         metadata["listing"],
                         metadata["teacher"],
                         metadata["arithmetic"],
                         metadata["vocab_file"]};
    if (metadata.contains("teacher_sizes"))
      parse_json(metadata["teacher_sizes"]).get_to(checkpoint.record.teacher_sizes);
    if (metadata.contains("derived"))
      parse_json(metadata["derived"]).get_to(checkpoint.record.derived);
    checkpoint.progress = parse_progress(metadata["progress"]);
  } catch (const json::exception&) {
    throw damaged();
  }
  const Recipe& recipe = checkpoint.record.recipe;
  const StepState& state = checkpoint.progress.state;
  if (std::min(recipe.batch_size, recipe.global_batch_size) < 1 || state.step < 1 ||
      state.position < 0 || recipe.betas.size() != 2 || recipe.scale.size() != 2 ||
      recipe.ratio.size() != 2 || !(recipe.mask_prob >= 0 && recipe.mask_prob <= 1) ||
      !(recipe.val_split >= 0 && recipe.val_split < 1)) {
    throw damaged();
  }
  const std::vector<EpochMetrics>& metrics = checkpoint.record.metrics;
  const int64_t first_ranks = metrics.empty() ? 1 : metrics[0].world_size;
  if (!metadata.contains("derived") && recipe.global_batch_size == recipe.batch_size * first_ranks)
    checkpoint.record.derived = {"--global-batch-size"};
  if (metrics.empty()) checkpoint.best.emplace();
  return checkpoint;
}

bool is_newer_format(const OpenFile& file) {
  const std::string version = own_format_version(peek_metadata(file)).value_or("");
  return std::strtol(version.c_str(), nullptr, 10) > std::stol(kFormatVersion);
}

}  // namespace ddp

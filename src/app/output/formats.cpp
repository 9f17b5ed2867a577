#include "app/output/formats.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "app/data/figure.h"
#include "app/settings/table.h"
#include "build_info.h"
#include "engine/core/json.h"

namespace ddp {

using nlohmann::json;

namespace {

constexpr const char* kFormatVersion = "1";

// The fields of a record that its metadata holds as they are, by their keys.
constexpr std::pair<const char*, std::string RunRecord::*> kRecordTexts[]{
    {"data", &RunRecord::data},
    {"init", &RunRecord::init},
    {"job", &RunRecord::job},
    {"agents", &RunRecord::agents},
    {"listing", &RunRecord::listing},
    {"teacher", &RunRecord::teacher},
    {"arithmetic", &RunRecord::arithmetic},
    {"vocab_file", &RunRecord::vocab_file}};

json json_of(const Setting& setting, const Settings& settings) {
  return setting.visit(settings, [](const auto& value) { return json(value); });
}

// Two keys of the format differ from their fields.
std::string settings_json(const Settings& settings, Setting::Part part) {
  json fields;
  for (const Setting& setting : all_settings()) {
    if (setting.part == part) fields[setting.name] = json_of(setting, settings);
  }
  if (fields.erase("std") > 0) fields["deviation"] = settings.description.std;
  if (fields.erase("no_shuffle") > 0) fields["shuffle"] = !settings.recipe.no_shuffle;
  return fields.dump();
}

// Earlier releases wrote fewer fields.
Settings parse_settings(json fields, Setting::Part part) {
  fields["no_shuffle"] = !fields.value("shuffle", true);
  fields.emplace("hold_out", "position");
  fields.emplace("freezes_within_numbers", !fields.value("freeze", "").empty());
  if (part == Setting::model) fields["std"] = fields.at("deviation");
  Settings settings;
  for (const Setting& setting : all_settings()) {
    if (setting.part != part || !fields.contains(setting.name)) continue;
    setting.visit(settings, [&](auto& value) { fields[setting.name].get_to(value); });
  }
  return settings;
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
    const Settings parsed = parse_settings(fields, Setting::model);
    description = parsed.description;
    // A transformer's sizes are each not given, or what its flag accepts.
    for (const Setting& setting : all_flags()) {
      const bool is_size =
          !only_for(setting.flag(), "linear").empty() && setting.key != Flag::hidden;
      if (is_size && !setting.has_value(parsed) && !setting.is_default(parsed)) throw damaged();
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

// Other tools write a format_version too, but no description in JSON beside it.
std::optional<std::string> own_format_version(Metadata metadata) {
  const bool is_own =
      metadata.contains("format_version") && metadata["description"].starts_with('{');
  return is_own ? std::optional(metadata["format_version"]) : std::nullopt;
}

}  // namespace

std::string terms_text(const LossTerms& terms) {
  std::string text;
  for (const auto& [name, loss] : terms) text += fmt::format(", {}: {:.4f}", name, loss);
  return text;
}

std::string balanced_accuracy_text(double accuracy, std::optional<double> balanced) {
  const bool differs = balanced && std::abs(*balanced - accuracy) > 0.05;
  return differs ? fmt::format(", Balanced accuracy: {:.4f}", *balanced) : "";
}

// What a run on text calls its test is the corpus's validation part.
std::string best_epoch_text(std::span<const EpochMetrics> metrics) {
  const EpochMetrics& best = best_of(metrics);
  const bool is_of_text = !best.terms.empty();
  const std::string when =
      is_of_text ? fmt::format("step {}", best.step) : fmt::format("epoch {}", best.epoch);
  if (std::isnan(best.test_accuracy)) return when + ", the latest, since nothing was tested";
  return fmt::format("{}, with an accuracy of {:.4f} on the {} set", when, best.accuracy(),
                     best.validation || is_of_text ? "validation" : "test");
}

std::string epoch_line(const EpochMetrics& metrics) {
  if (!metrics.terms.empty()) {
    return fmt::format("Step {}, Loss: {:.4f}{}{}, {:.1f} samples/s{}", metrics.step,
                       metrics.train_loss, terms_text(metrics.terms),
                       std::isnan(metrics.test_accuracy)
                           ? ""
                           : fmt::format(", Test accuracy: {:.4f}", metrics.test_accuracy),
                       metrics.samples_per_second,
                       metrics.tokens_per_second
                           ? fmt::format(", {:.0f} tokens/s", *metrics.tokens_per_second)
                           : "");
  }
  const auto& validation = metrics.validation;
  return fmt::format(
      "Epoch {}, Loss: {:.4f}, Test accuracy: {:.4f}{}, {:.0f} samples/s{}", metrics.epoch,
      metrics.train_loss, metrics.test_accuracy,
      validation ? fmt::format(", Validation accuracy: {:.4f}", validation->accuracy) : "",
      metrics.samples_per_second,
      balanced_accuracy_text(metrics.test_accuracy, metrics.test_balanced_accuracy));
}

std::map<std::string, std::string> settings_by_flag(const ModelDescription& description,
                                                    const Recipe& recipe) {
  const Settings settings{description, recipe};
  std::map<std::string, std::string> by_flag;
  for (const Setting& setting : all_flags()) {
    if (setting.part != Setting::run) by_flag[setting.flag()] = json_of(setting, settings).dump();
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

Metadata metadata_of(const RunRecord& record) {
  Metadata metadata{{"recipe", settings_json({.recipe = record.recipe}, Setting::recipe)},
                    {"teacher_sizes", json(record.teacher_sizes).dump()},
                    {"derived", json(record.derived).dump()},
                    {"version", kVersion}};
  for (const auto& [key, field] : kRecordTexts) metadata[key] = record.*field;
  metadata.merge(model_file({}, record.description).metadata);
  return metadata;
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
  saved.weights = model_tensors(std::move(saved.weights));
  return saved;
}

SavedRun read_run(TensorFile file) {
  Metadata metadata = file.metadata;
  for (const char* key : {"format_version", "recipe", "progress", "metrics", "data"}) {
    if (!metadata.contains(key)) {
      throw bad_input("it is no checkpoint. Name one, or use --init to start from these weights");
    }
  }
  read_model({{}, metadata});  // refuses another version of the format
  SavedRun run{read_checkpoint(std::move(file))};
  run.is_of_old_readers = !metadata.contains("version");

  RunRecord& record = run.record;
  try {
    record.description = parse_description(metadata["description"]);
    record.recipe = parse_settings(parse_json(metadata["recipe"]), Setting::recipe).recipe;
    for (const auto& [key, field] : kRecordTexts) record.*field = metadata[key];
    if (metadata.contains("teacher_sizes"))
      parse_json(metadata["teacher_sizes"]).get_to(record.teacher_sizes);
    if (metadata.contains("derived")) parse_json(metadata["derived"]).get_to(record.derived);
  } catch (const json::exception&) {
    throw damaged_checkpoint();
  }
  const Recipe& recipe = record.recipe;
  if (std::min(recipe.batch_size, recipe.global_batch_size) < 1 || recipe.betas.size() != 2 ||
      recipe.scale.size() != 2 || recipe.ratio.size() != 2 ||
      !(recipe.mask_prob >= 0 && recipe.mask_prob <= 1) ||
      !(recipe.val_split >= 0 && recipe.val_split < 1)) {
    throw damaged_checkpoint();
  }
  const int64_t first_ranks = run.metrics.empty() ? 1 : run.metrics[0].world_size;
  if (!metadata.contains("derived") && recipe.global_batch_size == recipe.batch_size * first_ranks)
    record.derived = {"--global-batch-size"};
  return run;
}

bool is_newer_format(const OpenFile& file) {
  const std::string version = own_format_version(peek_metadata(file)).value_or("");
  return std::strtol(version.c_str(), nullptr, 10) > std::stol(kFormatVersion);
}

}  // namespace ddp

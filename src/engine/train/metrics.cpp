#include "engine/train/metrics.h"

#include <sstream>

#include "engine/core/json.h"

namespace ddp {

using nlohmann::json;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(EpochMetrics, epoch, step, train_loss, test_loss, test_accuracy,
                                   lr, world_size, device, samples_per_second, train_seconds)

namespace {

void add_evaluation(json& line, const std::string& name, const std::optional<Evaluation>& result) {
  if (result) line.update({{name + "_loss", result->loss}, {name + "_accuracy", result->accuracy}});
  if (result && result->top5) line[name + "_top5"] = *result->top5;
  if (result && result->balanced_accuracy)
    line[name + "_balanced_accuracy"] = *result->balanced_accuracy;
}

std::optional<double> number_if_any(const json& fields, const char* key) {
  return fields.contains(key) ? std::optional(fields[key].get<double>()) : std::nullopt;
}

}  // namespace

const EpochMetrics& best_of(std::span<const EpochMetrics> metrics) {
  size_t best = metrics.size() - 1;
  while (best > 0 && !metrics[best].is_best) --best;
  return metrics[best];
}

// A run that an old release began keeps its rule, by which the earliest wins a tie.
bool ends_with_new_best(std::span<const EpochMetrics> metrics) {
  const EpochMetrics& last = metrics.back();
  if (metrics.size() == 1 || std::isnan(last.test_accuracy)) return true;
  const EpochMetrics& best = best_of(metrics.first(metrics.size() - 1));
  if (last.accuracy() != best.accuracy()) return last.accuracy() > best.accuracy();
  return !metrics.front().is_of_old_release && last.loss() < best.loss();
}

std::string metrics_lines(std::span<const EpochMetrics> metrics) {
  std::string lines;
  for (const EpochMetrics& epoch : metrics) {
    json line = epoch;
    line.update(epoch.terms);
    add_evaluation(line, "val", epoch.validation);
    if (epoch.test_top5) line["test_top5"] = *epoch.test_top5;
    if (epoch.test_balanced_accuracy)
      line["test_balanced_accuracy"] = *epoch.test_balanced_accuracy;
    if (!epoch.is_of_old_release) line["is_best"] = epoch.is_best;
    if (epoch.data_wait_seconds) line["data_wait_seconds"] = *epoch.data_wait_seconds;
    if (epoch.tokens_per_second) line["tokens_per_second"] = *epoch.tokens_per_second;
    lines += line.dump() + '\n';
  }
  return lines;
}

std::vector<EpochMetrics> parse_metrics(const std::string& lines) {
  std::vector<EpochMetrics> metrics;
  std::istringstream stream(lines);
  for (std::string line; std::getline(stream, line);) {
    json fields = parse_json(line);
    if (fields.at("test_loss").is_null()) fields["test_loss"] = fields["test_accuracy"] = NAN;
    EpochMetrics& epoch = metrics.emplace_back(fields.get<EpochMetrics>());
    for (const auto& [name, value] : fields.items()) {
      const bool is_whole_loss = name == "train_loss" || name == "test_loss" || name == "val_loss";
      if (name.ends_with("_loss") && !is_whole_loss) epoch.terms[name] = value;
    }
    epoch.test_top5 = number_if_any(fields, "test_top5");
    epoch.data_wait_seconds = number_if_any(fields, "data_wait_seconds");
    epoch.tokens_per_second = number_if_any(fields, "tokens_per_second");
    epoch.test_balanced_accuracy = number_if_any(fields, "test_balanced_accuracy");
    if (fields.contains("val_loss")) {
      epoch.validation = {.loss = fields.at("val_loss").get<double>(),
                          .accuracy = fields.at("val_accuracy").get<double>(),
                          .top5 = number_if_any(fields, "val_top5"),
                          .balanced_accuracy = number_if_any(fields, "val_balanced_accuracy")};
    }
    epoch.is_of_old_release = !fields.contains("is_best");
    epoch.is_best =
        epoch.is_of_old_release ? ends_with_new_best(metrics) : fields["is_best"].get<bool>();
  }
  return metrics;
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
  for (size_t end = lines.find('\n'); end != std::string::npos; end = lines.find('\n', kept)) {
    const json line = json::parse(lines.substr(kept, end - kept), nullptr, false);
    if (!line.contains("step") || line["step"] > step) break;
    kept = end + 1;
  }
  return lines.substr(0, kept);
}

}  // namespace ddp

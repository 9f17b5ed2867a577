#include "engine/train/checkpoint.h"

#include "engine/core/json.h"

namespace ddp {
namespace {

constexpr const char* kOptimizerPrefix = "optimizer.";
constexpr const char* kBestPrefix = "best.";
constexpr const char* kAveragePrefix = "ema.";

// Of a logged term's latest value and of its sum. The first term has the keys that were released.
std::pair<std::string, std::string> keys_of_term(int term) {
  if (term == 0) return {"step_apart", "apart_sum"};
  return {fmt::format("step_term_{}", term), fmt::format("term_sum_{}", term)};
}

std::string progress_text(const RunProgress& progress) {
  const StepState& state = progress.state;
  nlohmann::json fields{{"epoch", progress.epoch},
                        {"step", state.step},
                        {"position", state.position},
                        {"loss_sum", state.loss_sum},
                        {"step_loss", state.step_loss},
                        {"train_seconds", progress.train_seconds},
                        {"data_wait_seconds", progress.data_wait_seconds},
                        {"line_is_due", progress.line_is_due}};
  for (int term = 0; term < kMostLossTerms; ++term) {
    if (term > 0 && state.step_terms[term] == 0 && state.term_sums[term] == 0) continue;
    const auto [latest, sum] = keys_of_term(term);
    fields[latest] = state.step_terms[term];
    fields[sum] = state.term_sums[term];
  }
  return fields.dump();
}

// Earlier releases wrote fewer fields.
RunProgress parse_progress(const std::string& text) {
  const nlohmann::json fields = parse_json(text);
  RunProgress progress{.epoch = fields.at("epoch"),
                       .state = {.step = fields.at("step"),
                                 .loss_sum = fields.at("loss_sum"),
                                 .position = fields.at("position"),
                                 .step_loss = fields.value("step_loss", 0.0F)},
                       .train_seconds = fields.value("train_seconds", 0.0),
                       .line_is_due = fields.value("line_is_due", false),
                       .data_wait_seconds = fields.value("data_wait_seconds", 0.0)};
  for (int term = 0; term < kMostLossTerms; ++term) {
    const auto [latest, sum] = keys_of_term(term);
    progress.state.step_terms[term] = fields.value(latest, 0.0F);
    progress.state.term_sums[term] = fields.value(sum, 0.0);
  }
  return progress;
}

}  // namespace

TensorFile checkpoint_file(Checkpoint checkpoint) {
  TensorFile file{std::move(checkpoint.weights), std::move(checkpoint.metadata)};
  put_under(kOptimizerPrefix, checkpoint.optimizer, file.tensors);
  put_under(kAveragePrefix, checkpoint.average, file.tensors);
  if (checkpoint.best) {
    if (!checkpoint.best_is_latest) put_under(kBestPrefix, *checkpoint.best, file.tensors);
    file.metadata["best"] = checkpoint.best_is_latest ? "latest" : "apart";
  }
  file.metadata["progress"] = progress_text(checkpoint.progress);
  file.metadata["metrics"] = metrics_lines(checkpoint.metrics);
  return file;
}

Checkpoint read_checkpoint(TensorFile file) {
  Metadata& metadata = file.metadata;
  if (!metadata.contains("progress") || !metadata.contains("metrics"))
    throw bad_input("it is no checkpoint");
  Checkpoint checkpoint;
  try {
    checkpoint.progress = parse_progress(metadata["progress"]);
    checkpoint.metrics = parse_metrics(metadata["metrics"]);
  } catch (const nlohmann::json::exception&) {
    throw damaged_checkpoint();
  }
  const StepState& state = checkpoint.progress.state;
  if (state.step < 1 || state.position < 0) throw damaged_checkpoint();

  checkpoint.optimizer = take_under(kOptimizerPrefix, file.tensors);
  checkpoint.average = take_under(kAveragePrefix, file.tensors);
  StateDict best = take_under(kBestPrefix, file.tensors);
  checkpoint.weights = std::move(file.tensors);
  checkpoint.best_is_latest = metadata["best"] == "latest";
  if (checkpoint.best_is_latest) checkpoint.best = checkpoint.result();
  if (metadata["best"] == "apart") checkpoint.best = std::move(best);
  if (checkpoint.metrics.empty()) checkpoint.best.emplace();

  for (const char* key : {"progress", "metrics", "best"}) metadata.erase(key);
  checkpoint.metadata = std::move(metadata);
  return checkpoint;
}

Error damaged_checkpoint() { return bad_input("its record is damaged. Use a valid copy"); }

StateDict model_tensors(StateDict tensors) {
  for (const char* prefix : {kOptimizerPrefix, kBestPrefix}) take_under(prefix, tensors);
  StateDict average = take_under(kAveragePrefix, tensors);
  return average.empty() ? std::move(tensors) : std::move(average);
}

}  // namespace ddp

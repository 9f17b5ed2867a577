// Keeps a run from writing over files that are not its own.
#include <nlohmann/json.hpp>

#include "app/commands/commands.h"
#include "app/model_files/bert_files.h"
#include "app/model_files/timm_files.h"
#include "engine/core/log.h"
#include "engine/train/profiler.h"

namespace ddp {
namespace {

void claim_trace(const Job& job, const OutputFolder* output) {
  const fs::path path = job.trace;
  const fs::path folder = path.parent_path() / ".";
  prepare_folder(job.is_trial() ? nearest_existing(folder) : folder, "--trace");
  if (output != nullptr && are_one_file(folder, output->path()) && is_runs_file(path.filename()))
    throw bad_input("--trace {} is a file of the run. Name another, such as trace.json.",
                    job.trace);
  if (!path_exists(path)) return;
  if (!fs::is_regular_file(path))
    throw bad_input("--trace {} is no plain file. Name one, such as trace.json.", job.trace);
  if (job.overwrite || fs::is_empty(path) || is_a_trace(open_file(path))) return;
  throw bad_input("--trace {} exists, and is no run's trace. Name a new file, or add --overwrite.",
                  job.trace);
}

// By their names.
std::map<std::string, std::string> files_beside_model(const Job& job, bool is_finished = true) {
  if (!job.is_of_text()) return {};
  return files_for_transformers(job.description, job.recipe, job.tokenizer->pad,
                                is_finished ? "" : kStoppedModel);
}

// A run's config names other weights after a stop, and version 0.4.0 wrote no model_max_length.
bool is_runs_own(const std::string& found, const std::string& wanted) {
  using nlohmann::json;
  json old = json::parse(found, nullptr, /*allow_exceptions=*/false);
  json own = json::parse(wanted, nullptr, /*allow_exceptions=*/false);
  if (!old.is_object() || !own.is_object()) return found == wanted;
  old.erase("transformers_weights");
  if (!old.contains("model_max_length")) own.erase("model_max_length");
  return old == own;
}

// A config.json of the user's own stays. An earlier run's has gone with that run.
void save_config_for_timm(OutputFolder& folder, const Job& job) {
  const std::string config = config_for_timm(job.description);
  const fs::path path = folder.path() / "config.json";
  if (config.empty()) return;
  if (!path_exists(path)) return folder.save("config.json", config);
  if (fs::is_regular_file(path) && read_file(path) == config) return;
  note(
      "warning: {} is not this run's, and is left as it is. For the one by which timm loads the "
      "model, move it away and resume",
      path.string());
}

// The first of those files that would replace or hide another; empty if there is none. The
// run's own vocabulary is as good as its copy.
std::string file_in_the_way(const OutputFolder& folder, const Job& job) {
  for (const auto& [name, text] : files_beside_model(job)) {
    const fs::path path = folder.path() / name;
    if (path_exists(path) && !are_one_file(path, job.record.vocab_file) &&
        !is_runs_own(read_file(path), text))
      return path;
  }
  const fs::path tokenizer = folder.path() / "tokenizer.json";
  return job.is_of_text() && path_exists(tokenizer) ? tokenizer : "";
}

}  // namespace

OutputFolder* claim_outputs(const Job& job) {
  OutputFolder* folder = job.start->folder(job);
  if (!job.trace.empty()) claim_trace(job, folder);
  if (const std::string path = folder != nullptr ? file_in_the_way(*folder, job) : "";
      !path.empty() && !job.overwrite) {
    throw bad_input(
        "{} would be replaced by the model's. Choose another --output-dir, or add --overwrite.",
        path);
  }
  if (folder != nullptr && job.overwrite && !job.is_of_text() && folder->has_foreign_config()) {
    note(
        "warning: {} will not describe this run's model. Name the model's file, and not its folder",
        (folder->path() / "config.json").string());
  }
  return job.is_trial() ? nullptr : folder;
}

void save_files(OutputFolder& folder, const Job& job, bool is_finished) {
  if (!job.is_of_text()) return save_config_for_timm(folder, job);
  if (const std::string path = file_in_the_way(folder, job); !path.empty() && !job.overwrite)
    return note(
        "warning: {} has appeared since the start, so the model's configs are not saved. "
        "Move it away and resume",
        path);
  std::error_code absent;
  fs::remove(folder.path() / "tokenizer.json", absent);
  for (const auto& [name, text] : files_beside_model(job, is_finished)) {
    if (!are_one_file(folder.path() / name, job.record.vocab_file)) folder.save(name, text);
  }
  if (is_finished) fs::remove(folder.path() / kStoppedModel, absent);
}

}  // namespace ddp

#include "app/commands/train_outputs.h"

#include "engine/core/log.h"
#include "engine/train/profiler.h"

namespace ddp {
namespace {

void claim_trace(const Options& options, const OutputFolder* output) {
  const fs::path path = options.trace;
  const fs::path folder = path.parent_path() / ".";
  prepare_folder(options.is_trial ? nearest_existing(folder) : folder, "--trace");
  std::error_code absent;
  if (output != nullptr && fs::equivalent(folder, output->path(), absent) &&
      is_runs_file(path.filename()))
    throw bad_input("--trace {} is a file of the run. Name another, such as trace.json.",
                    options.trace);
  if (!fs::exists(path, absent)) return;
  if (!fs::is_regular_file(path))
    throw bad_input("--trace {} is no plain file. Name one, such as trace.json.", options.trace);
  if (options.overwrite || fs::is_empty(path) || is_a_trace(open_file(path))) return;
  throw bad_input("--trace {} exists, and is no run's trace. Name a new file, or add --overwrite.",
                  options.trace);
}

// The first of the workload's files that would replace or hide another; empty if there is none. The
// run's own vocabulary is as good as its copy.
std::string file_in_the_way(const OutputFolder& folder, const Workload& work) {
  std::error_code absent;
  for (const auto& [name, text] : work.files) {
    const fs::path path = folder.path() / name;
    if (fs::exists(path, absent) && !fs::equivalent(path, work.record.vocab_file, absent) &&
        read_file(path) != text)
      return path;
  }
  const fs::path tokenizer = folder.path() / "tokenizer.json";
  return work.files.contains("vocab.txt") && fs::exists(tokenizer, absent) ? tokenizer : "";
}

}  // namespace

OutputFolder* claim_outputs(const Options& options, RunStart& start, const Workload& work) {
  OutputFolder* folder = start.folder(options);
  if (!options.trace.empty()) claim_trace(options, folder);
  if (const std::string path = folder != nullptr ? file_in_the_way(*folder, work) : "";
      !path.empty() && !options.overwrite) {
    throw bad_input(
        "{} would be replaced by the model's. Choose another --output-dir, or add --overwrite.",
        path);
  }
  if (folder != nullptr && options.overwrite && work.files.empty() &&
      fs::exists(folder->path() / "config.json")) {
    note(
        "warning: {} will not describe this run's model. Name the model's file, and not its folder",
        (folder->path() / "config.json").string());
  }
  return options.is_trial ? nullptr : folder;
}

void save_files(OutputFolder& folder, const Workload& work, bool may_overwrite) {
  if (const std::string path = file_in_the_way(folder, work); !path.empty() && !may_overwrite)
    return note(
        "warning: {} has appeared since the start, so the model's configs are not saved. "
        "Move it away and resume",
        path);
  std::error_code absent;
  if (work.files.contains("vocab.txt")) fs::remove(folder.path() / "tokenizer.json", absent);
  for (const auto& [name, text] : work.files) {
    if (!fs::equivalent(folder.path() / name, work.record.vocab_file, absent))
      folder.save(name, text);
  }
}

}  // namespace ddp

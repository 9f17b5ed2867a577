#include "cli/resume.h"

#include "dist/host.h"
#include "util/log.h"

namespace ddp {
namespace {

int64_t count_in(const char* variable) {
  return integer_of(current_environment(), variable).value_or(0);
}

Claimant this_process(double patience) {
  const int64_t job = count_in("SLURM_JOB_ID");
  return {fmt::format("process {} on {}{}", getpid(), host_name(),
                      job == 0 ? "" : fmt::format(", in job {}", job)),
          job, count_in("SLURM_RESTART_COUNT"), patience};
}

fs::path folder_of_job() {
  const int64_t job = count_in("SLURM_JOB_ID");
  if (job != 0) return fmt::format("runs/job-{}", job);
  throw bad_input(
      "outside SLURM, --resume auto needs the run's folder. Name it with --output-dir.");
}

Checkpoint parse_checkpoint(const std::string& bytes, const fs::path& path) {
  if (is_newer_format(bytes)) {
    throw bad_input(
        "cannot resume from {}: its format version is newer than this ddp_mnist reads. Use a newer "
        "ddp_mnist; if none wrote it, it is damaged: remove it.",
        path.string());
  }
  try {
    return read_checkpoint(decode_safetensors(bytes));
  } catch (const Error& error) {
    throw bad_input("cannot resume from {}: {}.", path.string(), error.what());
  }
}

// The settings that no resume may change, by their flags.
std::map<std::string, std::string> fixed_settings(const ModelDescription& description,
                                                  const Recipe& recipe) {
  std::map<std::string, std::string> settings = settings_by_flag(description, recipe);
  for (const char* flag : {"--epochs", "--max-steps", "--batch-size"}) settings.erase(flag);
  if (description.model != "mlp") settings.erase("--hidden");
  return settings;
}

// Version 0.1.0 kept the best weights only in a file of their own.
Tensors best_beside(const fs::path& checkpoint) {
  const fs::path path = checkpoint.parent_path() / "best.safetensors";
  try {
    return read_model(decode_safetensors(read_file(path))).weights;
  } catch (const Error&) {
    note("warning: {} is missing or damaged, so the best model so far is lost", path.string());
    return {};
  }
}

}  // namespace

void inherit_settings(Options& options, const RunRecord& saved) {
  const auto given = [&](const std::string& flag) { return options.given.contains(flag); };
  const Recipe typed = std::exchange(options.recipe, saved.recipe);
  if (given("--batch-size")) options.recipe.batch_size = typed.batch_size;
  if (given("--epochs") || given("--max-steps")) {
    options.recipe.epochs = typed.epochs;
    options.recipe.max_steps = typed.max_steps;
  }
  if (options.device == "cpu" && given("--precision")) options.recipe.precision = typed.precision;

  std::vector<std::string> changes;
  const auto wanted = settings_by_flag(options.description, typed);
  for (const auto& [flag, value] : fixed_settings(saved.description, options.recipe)) {
    if (!given(flag) || wanted.at(flag) == value) continue;
    changes.push_back(fmt::format("{} from {} to {}", flag, value, wanted.at(flag)));
  }
  if (!changes.empty()) {
    throw bad_input(
        "a resume cannot change {}. Leave that out, or start a new run from the checkpoint's "
        "weights with --init and another --output-dir.",
        fmt::join(changes, ", or "));
  }
  options.description = saved.description;
  options.init.clear();
}

RunStart::RunStart(World& world, Options& options) : world_(world) {
  // The agents of one torchrun job can differ in their counts.
  const bool restarted =
      world.max(static_cast<double>(
          std::max(count_in("SLURM_RESTART_COUNT"), count_in("TORCHELASTIC_RESTART_COUNT")))) > 0;
  std::string bytes;
  world.on_root([&] { bytes = find(options, restarted); });
  world.broadcast(bytes);
  if (bytes.empty()) return;
  world.together([&] {
    checkpoint_ = parse_checkpoint(bytes, path_);
    inherit_settings(options, checkpoint_->record);
  });
}

// Returns the checkpoint's bytes, or none for a new run.
std::string RunStart::find(const Options& options, bool restarted) {
  const bool automatic = options.resume == "auto" || (restarted && !options.output_dir.empty());
  const bool named = !options.resume.empty() && options.resume != "auto";
  if (automatic || (named && !options.output_dir.empty())) {
    folder_.emplace(options.output_dir.empty() ? folder_of_job() : fs::path(options.output_dir),
                    this_process(/*patience=*/kGrace));
  }
  std::string bytes = automatic ? newest_sound_checkpoint() : "";
  if (bytes.empty() && named) {
    if (std::error_code unreadable; fs::is_directory(options.resume, unreadable)) {
      throw bad_input(
          "{} is a folder. To go on with the run in it, give --resume auto --output-dir {}",
          options.resume, shell_word(options.resume));
    }
    bytes = read_file(options.resume);
    path_ = options.resume;
    const RunRecord record = parse_checkpoint(bytes, path_).record;
    if (folder_) refuse_another_run(options, record);
  } else if (!bytes.empty()) {
    folder_->adopt_run(path_);
  } else if (automatic) {
    if (fs::exists(folder_->path() / "model.safetensors") && !options.overwrite) {
      throw bad_input(
          "{} holds a trained model, but no checkpoint to resume. Choose another --output-dir, or "
          "add --overwrite to start again.",
          folder_->path().string());
    }
    note("no checkpoint in {} yet: starting anew", folder_->path().string());
  }
  return bytes;
}

std::string RunStart::newest_sound_checkpoint() {
  const std::vector<fs::path> paths = folder_->checkpoints();
  for (const fs::path& path : paths) {
    std::string bytes = read_file(path);
    try {
      parse_checkpoint(bytes, path);
      path_ = path;
      return bytes;
    } catch (const Error& error) {
      if (is_newer_format(bytes)) throw;
      note("warning: {}", error.what());
    }
  }
  if (paths.empty()) return "";
  throw bad_input(
      "no checkpoint in {} is sound. Name a sound copy with --resume, or move them away to start "
      "again.",
      folder_->path().string());
}

// The folder's run goes on if it is the checkpoint's, or if nothing sound in it says otherwise.
void RunStart::refuse_another_run(const Options& options, const RunRecord& named) {
  const std::vector<fs::path> paths = folder_->checkpoints();
  bool same = !paths.empty() || !fs::exists(folder_->path() / "model.safetensors");
  for (const fs::path& path : paths) {
    const std::string own_bytes = read_file(path);
    try {
      const RunRecord own = parse_checkpoint(own_bytes, path).record;
      same = own.data == named.data && own.init == named.init &&
             fixed_settings(own.description, own.recipe) ==
                 fixed_settings(named.description, named.recipe);
      break;
    } catch (const Error&) {
      same = !is_newer_format(own_bytes);
      if (!same) break;
    }
  }
  if (same) return folder_->adopt_run(path_);
  if (!options.overwrite) {
    throw bad_input(
        "{} holds another run than {}. Choose another --output-dir, or add --overwrite.",
        folder_->path().string(), path_.string());
  }
}

RunRecord RunStart::record(const Options& options, const std::string& data) const {
  const std::string init = options.init.empty() ? "" : fs::absolute(options.init).string();
  RunRecord record = checkpoint_ ? checkpoint_->record : RunRecord{.data = data, .init = init};
  if (record.data != data) {
    throw bad_input(
        "a resume cannot change the data: the checkpoint's has {}, and this has {}. Give the run's "
        "--data_dir.",
        record.data, data);
  }
  record.description = options.description;
  record.recipe = options.recipe;
  return record;
}

void RunStart::restore(Trainer& trainer) {
  if (!checkpoint_) return;
  Checkpoint checkpoint = std::move(*checkpoint_);
  world_.on_root([&] {
    note("resuming from {}: step {}, in epoch {}", path_.string(), checkpoint.progress.state.step,
         checkpoint.progress.epoch);
    if (!checkpoint.best) checkpoint.best = best_beside(path_);
  });
  world_.together([&] { trainer.resume(std::move(checkpoint)); });
}

RunFolder& RunStart::folder(const Options& options) {
  if (folder_) return *folder_;
  folder_.emplace(options.output_dir, this_process(/*patience=*/0));
  if (folder_->holds_earlier_run() && !options.overwrite) {
    throw bad_input(
        "{} already holds a run. Go on with it by --resume auto, choose another --output-dir, or "
        "add --overwrite.",
        folder_->path().string());
  }
  return *folder_;
}

}  // namespace ddp

#include "app/job/resume.h"

#include <nlohmann/json.hpp>

#include "app/data/hub.h"
#include "app/job/inputs.h"
#include "app/output/torch_file.h"
#include "app/settings/table.h"
#include "app/settings/toml.h"
#include "engine/core/log.h"
#include "engine/core/text.h"

namespace ddp {
namespace {

fs::path folder_of_job() {
  const int64_t job = LockOwner::this_process().job;
  if (job != 0) return fmt::format("runs/job-{}", job);
  throw bad_input(
      "outside SLURM, --resume auto needs the run's folder. Name it with --output-dir.");
}

// For --load.
bool has_checkpoint_to_load(const fs::path& folder, const fs::path& output) {
  std::error_code absent;
  if (folder.empty()) return false;
  if (fs::is_directory(folder, absent) && !checkpoints_in(folder).empty()) return true;
  if (fs::exists(folder / "latest_checkpointed_iteration.txt", absent)) {
    throw bad_input(
        "--load {} holds a checkpoint of Megatron's, which cannot be read. Convert it with Hugging "
        "Face's convert_megatron_bert_checkpoint.py, give the result to --init, and choose another "
        "folder.",
        folder.string());
  }
  if (fs::equivalent(folder, output, absent)) return false;
  if (fs::is_regular_file(folder, absent) || fs::exists(folder / "config.json", absent)) {
    throw bad_input(
        "--load {} is no folder with a checkpoint. Give a checkpoint's file to --resume, or a "
        "model to --init.",
        folder.string());
  }
  note("warning: --load {} has no checkpoint", folder.string());
  return false;
}

SavedRun parse_checkpoint(const OpenFile& file, const fs::path& path) {
  if (is_newer_format(file)) {
    throw NewerCheckpoint(bad_input(
        "cannot resume from {}: its format version is newer than this ddp_mnist reads. Use a newer "
        "ddp_mnist; if none wrote it, it is damaged: remove it.",
        path.string()));
  }
  try {
    if (!is_safetensors(file) && is_torch_file(file)) {
      throw bad_input("it is PyTorch's. Use --init to start from its weights");
    }
    return read_run(read_safetensors(file));
  } catch (const Error& error) {
    throw bad_input("cannot resume from {}: {}.", path.string(), error.what());
  }
}

// The settings that no resume may change, by their flags.
std::map<std::string, std::string> fixed_settings(const ModelDescription& description,
                                                  const Recipe& recipe) {
  std::map<std::string, std::string> settings = settings_by_flag(description, recipe);
  Options any;
  for (const Setting& setting : flags_of(any)) {
    const bool is_idle =
        setting.part == Setting::model && !only_for(setting.flag(), description.model).empty();
    if (is_idle || setting.is(kFreeOnResume)) settings.erase(setting.flag());
  }
  return settings;
}

bool are_of_one_run(const SavedRun& first, const SavedRun& second) {
  const RunRecord& a = first.record;
  const RunRecord& b = second.record;
  const auto agree = [](const EpochMetrics& x, const EpochMetrics& y) {
    return x.step != y.step || x.train_loss == y.train_loss;
  };
  const auto [own, other] = std::ranges::mismatch(first.metrics, second.metrics, agree);
  const bool same_end =
      a.recipe.epochs == b.recipe.epochs && a.recipe.max_steps == b.recipe.max_steps;
  return a.data == b.data && a.init == b.init && a.teacher == b.teacher &&
         fixed_settings(a.description, a.recipe) == fixed_settings(b.description, b.recipe) &&
         (a.recipe.schedule == "constant" || a.recipe.lr_decay_iters != 0 || same_end) &&
         (own == first.metrics.end() || other == second.metrics.end());
}

// Version 0.1.0 kept the best weights only in a file of their own.
StateDict best_beside(const fs::path& checkpoint) {
  const fs::path path = checkpoint.parent_path() / "best.safetensors";
  try {
    return read_model(read_safetensors(open_file(path))).weights;
  } catch (const Error&) {
    note("warning: {} is missing or damaged, so the best model so far is lost", path.string());
    return {};
  }
}

// Whether data with another checksum may still be the checkpoint's: it has as many images, or lies
// where the run's recipe says.
bool may_be_same_files(const std::string& before, const std::string& now,
                       const fs::path& checkpoint, const fs::path& data_dir) {
  if (before.substr(0, before.find(',')) == now.substr(0, now.find(','))) return true;
  std::error_code absent;
  const fs::path recipe = checkpoint.parent_path() / "recipe.toml";
  return fs::exists(recipe, absent) &&
         std::ranges::any_of(read_config(recipe), [&](const ConfigEntry& entry) {
           return entry.key == "data-dir" && entry.values.size() == 1 &&
                  fs::equivalent(entry.values[0], data_dir, absent);
         });
}

bool is_now_streamed(const std::string& before, const std::string& now) {
  const size_t mark = now.find(kStreamed);
  return mark != std::string::npos && before.starts_with(now.substr(0, mark) + "crc32");
}

// Gives `options` the checkpoint's settings, and refuses flags that would change what is learnt.
void inherit_settings(Options& options, const RunRecord& saved) {
  const auto given = [&](const std::string& flag) { return options.given.contains(flag); };
  const Recipe typed = std::exchange(options.recipe, saved.recipe);
  if (given("--batch-size")) options.recipe.batch_size = typed.batch_size;
  if (given("--grad-dtype")) options.recipe.grad_dtype = typed.grad_dtype;
  if (given("--epochs") || given("--max-steps")) {
    options.recipe.epochs = typed.epochs;
    options.recipe.max_steps = typed.max_steps;
  }
  // A teacher may move. Its checksum tells whether it is the same.
  if (given("--teacher-model-file")) options.recipe.teacher_model_file = typed.teacher_model_file;
  if (given("--teacher-model")) options.recipe.teacher_model = typed.teacher_model;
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
  // The description lacks the sizes that its model does not take, but the teacher may take them.
  std::vector<std::pair<Setting, std::string>> idle;
  for (const Setting& setting : flags_of(options)) {
    if (setting.part == Setting::model && setting.has_value() &&
        !only_for(setting.flag(), saved.description.model).empty()) {
      idle.emplace_back(setting, setting.text());
    }
  }
  options.description = saved.description;
  for (const auto& [setting, text] : idle) setting.set(text);
  take_defaults(options, saved.teacher_sizes);
  // These stay as the run first derived them, unless this start gives them.
  const std::set<std::string> open = derived_flags(options);
  options.derived = saved.derived;
  std::erase_if(options.derived, [&](const std::string& flag) { return !open.contains(flag); });
  options.stream |= saved.data.find(kStreamed) != std::string::npos;
  // What else the folder has come to hold does not take the place of the run's data set.
  if (std::error_code absent;
      fs::exists(fs::path(options.data_dir) / saved.description.dataset, absent) &&
      saved.description.dataset != kOwnData) {
    options.given.insert("--dataset");
  }
}

// `before` is the checkpoint's recipe.
void tell_of_new_end(const Run& run, const Recipe& before) {
  const Schedule& schedule = run.plan.schedule;
  const int64_t planned = run.plan.steps_within(before.epochs, before.max_steps);
  if (run.steps_left() <= 0) {
    note("the run has done its {}; more {} would extend it", count_of(run.step(), "step"),
         run.plan.steps_per_epoch == 0 ? "--epochs" : "--train-iters");
  } else if (schedule.kind != Schedule::constant && schedule.decay_steps == 0 &&
             planned != schedule.total_steps) {
    note("warning: the {} schedule now ends at step {}, not {}, which moves the learning rate",
         before.schedule, schedule.total_steps, planned);
  }
}

}  // namespace

std::string absolute_model_name(const std::string& name) {
  return name.empty() || is_on_hub(name) ? name : fs::absolute(name).string();
}

RunStart::RunStart(World& world, Options& options) : world_(world), identity_(world) {
  std::string text;
  world.on_root([&] { text = nlohmann::json(find(options)).dump(); });
  world.broadcast(text);
  world.together([&] {
    const auto metadata = nlohmann::json::parse(text).get<Metadata>();
    if (metadata.empty()) {
      options.derived = derived_flags(options);
      return check_recipe(options.recipe);
    }
    if (!checkpoint_) checkpoint_ = read_run({{}, metadata});
    inherit_settings(options, checkpoint_->record);
  });
}

bool RunStart::is_this_jobs(const fs::path& folder) const {
  std::error_code absent;
  if ((!identity_.is_restart() && identity_.agents.empty()) || !fs::is_directory(folder, absent))
    return false;
  for (const fs::path& path : checkpoints_in(folder)) {
    const Metadata metadata = peek_metadata(open_file(path));
    if (!metadata.empty())
      return identity_.wrote(metadata, fs::exists(folder / "model.safetensors"));
  }
  return identity_.is_restart();  // which must not start anew over checkpoints that are damaged
}

Metadata RunStart::open(const fs::path& path) {
  const OpenFile file = open_file(path_ = path);
  checkpoint_ = parse_checkpoint(file, path);
  return peek_metadata(file);
}

Metadata RunStart::find(const Options& options) {
  const bool automatic = options.resume == "auto";
  const bool has_folder = !options.output_dir.empty();
  const bool goes_on = automatic || (has_folder && is_this_jobs(options.output_dir));
  if (goes_on || (has_folder && (identity_.is_restart() || !options.resume.empty()))) {
    const fs::path path = has_folder ? fs::path(options.output_dir) : folder_of_job();
    if (std::error_code absent; !options.is_trial || fs::is_directory(path, absent))
      folder_.emplace(path, LockOwner::this_process(/*patience=*/kGrace));
  }
  if (goes_on && folder_ && !checkpoints_in(folder_->path()).empty()) {
    Metadata metadata = open_newest(folder_->path());
    folder_->adopt_run(path_);
    return metadata;
  }
  const bool is_named = !automatic && !options.resume.empty();
  if (is_named || has_checkpoint_to_load(options.load, options.output_dir)) {
    Metadata metadata = is_named ? open_named(options.resume) : open_newest(options.load);
    bring_into_folder(options.overwrite);
    return metadata;
  }
  if (!folder_) return {};

  if (folder_->holds_trained_model() && !options.overwrite) {
    throw bad_input(
        "{} holds a trained model, but no checkpoint of this job. Choose another --output-dir, or "
        "add --overwrite to start again.",
        folder_->path().string());
  }
  note("no checkpoint in {} yet: starting anew", folder_->path().string());
  return {};
}

Metadata RunStart::open_newest(const fs::path& folder) {
  Metadata metadata;
  open_newest_checkpoint(folder, [&](const fs::path& path) { metadata = open(path); });
  return metadata;
}

Metadata RunStart::open_named(const std::string& name) {
  path_ = name;
  if (std::error_code unreadable; fs::is_directory(path_, unreadable)) {
    throw bad_input(
        "{} is a folder. To go on with the run in it, give --resume auto --output-dir {}", name,
        shell_word(path_));
  }
  return open(name);
}

void RunStart::bring_into_folder(bool may_overwrite) {
  if (folder_ && folder_has_the_run_of(*checkpoint_)) {
    folder_->adopt_run(path_);
  } else if (folder_ && !may_overwrite) {
    throw bad_input(
        "{} holds another run than {}. Choose another --output-dir, or add --overwrite.",
        folder_->path().string(), path_.string());
  }
}

// Also true where nothing valid says otherwise: the named file may be a copy, brought for a repair.
bool RunStart::folder_has_the_run_of(const SavedRun& named) const {
  if (fs::equivalent(path_.parent_path() / ".", folder_->path())) return true;
  const std::vector<fs::path> paths = checkpoints_in(folder_->path());
  for (const fs::path& path : paths) {
    const OpenFile file = open_file(path);
    try {
      return are_of_one_run(parse_checkpoint(file, path), named);
    } catch (const Error&) {
      if (is_newer_format(file)) return false;
    }
  }
  return !paths.empty() || !fs::exists(folder_->path() / "model.safetensors");
}

RunRecord RunStart::record(const Options& options, const std::string& data,
                           const std::string& listing, bool was_read_otherwise) const {
  RunRecord record = checkpoint_
                         ? checkpoint_->record
                         : RunRecord{.data = data, .init = absolute_model_name(options.init)};
  // Rank 0 alone can see the run's folder, and its refusal is all ranks'.
  if (record.data != data && was_read_otherwise && checkpoint_->is_of_old_readers &&
      (!world_.is_root() || may_be_same_files(record.data, data, path_, options.data_dir))) {
    if (world_.is_root()) {
      note(
          "warning: the checkpoint's data has {}, and this has {}. That is taken to be because "
          "this version reads such files more rightly, and the run goes on",
          record.data, data);
    }
    record.data = data;
  } else if (is_now_streamed(record.data, data) &&
             (record.listing.empty() || record.listing == listing)) {
    if (world_.is_root())
      note(
          "warning: the images are now streamed, so their pixels are not checked against the "
          "checkpoint's");
    record.data = data;
  } else if (record.data != data) {
    throw bad_input(
        "a resume cannot change the data: the checkpoint's has {}, and this has {}. Give the run's "
        "--data_dir, with the files that it had.",
        record.data, data);
  }
  record.description = options.description;
  record.recipe = options.recipe;
  record.listing = listing;
  record.derived = options.derived;
  if (!options.vocab_file.empty()) record.vocab_file = fs::absolute(options.vocab_file);
  record.job = identity_.job;
  record.agents = identity_.agents;
  return record;
}

void RunStart::restore(Trainer& trainer, const RunRecord& record) {
  if (!checkpoint_) return;
  SavedRun checkpoint = std::move(*checkpoint_);
  world_.on_root([&] {
    note("resuming from {}: step {}{}", path_.string(), checkpoint.progress.state.step,
         reads_text(checkpoint.record.description)
             ? ""
             : fmt::format(", in epoch {}", checkpoint.progress.epoch));
    if (checkpoint.is_of_old_readers && checkpoint.record.recipe.precision == "bf16") {
      note(
          "warning: the checkpoint's --precision bf16 only rounded the factors of products. On a "
          "GPU it is now mixed precision, which also stores activations in bf16, so results will "
          "differ a little");
    }
    if (!checkpoint.best) checkpoint.best = best_beside(path_);
  });
  const RunRecord saved = checkpoint.record;
  // Should the agents that the checkpoint names leave, the new ones must know it for their own.
  trainer.resume(std::move(checkpoint), /*saves_again=*/record.agents != saved.agents);
  if (world_.is_root()) tell_of_new_end(trainer.run(), saved.recipe);
}

OutputFolder* RunStart::folder(const Options& options) {
  if (std::error_code absent;
      options.is_trial && !folder_ && !fs::is_directory(options.output_dir, absent))
    return nullptr;
  const bool is_new_run = !folder_;
  if (is_new_run) folder_.emplace(options.output_dir, LockOwner::this_process(/*patience=*/0));
  if (options.overwrite) return &*folder_;
  if (is_new_run && folder_->holds_earlier_run()) {
    throw bad_input(
        "{} already holds a run. Go on with it by --resume auto, choose another --output-dir, or "
        "add --overwrite.",
        folder_->path().string());
  }
  if (const Texts foreign = folder_->foreign_files(); !foreign.empty()) {
    throw bad_input(
        "{} holds {}, which no run wrote, and which this run would replace or hide. Choose another "
        "--output-dir, or add --overwrite.",
        folder_->path().string(), some_of(foreign));
  }
  return &*folder_;
}

}  // namespace ddp

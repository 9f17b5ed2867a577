#include "app/job/resume.h"

#include <nlohmann/json.hpp>

#include "app/data/hub.h"
#include "app/job/inputs.h"
#include "app/models/models.h"
#include "app/output/weights_file.h"
#include "app/settings/table.h"
#include "app/settings/toml_syntax.h"
#include "app/util/strings.h"
#include "engine/core/log.h"

namespace ddp {
namespace {

fs::path folder_of_job() {
  const int64_t job = LockOwner::this_process().job;
  if (job != 0) return fmt::format("runs/job-{}", job);
  throw bad_input(
      "outside SLURM, --resume auto needs the run's folder. Name it with --output-dir.");
}

// Whether the folder of --load has one. Refuses what is likely meant for --resume or --init.
bool has_checkpoint_to_load(const fs::path& folder, const fs::path& output) {
  std::error_code absent;
  if (folder.empty()) return false;
  if (is_a_folder(folder) && !checkpoints_in(folder).empty()) return true;
  if (path_exists(folder / "latest_checkpointed_iteration.txt")) {
    throw bad_input(
        "--load {} holds a checkpoint of Megatron's, which cannot be read. Convert it with Hugging "
        "Face's convert_megatron_bert_checkpoint.py, give the result to --init, and choose another "
        "folder.",
        folder.string());
  }
  if (are_one_file(folder, output)) return false;
  if (fs::is_regular_file(folder, absent) || path_exists(folder / "config.json")) {
    throw bad_input(
        "--load {} is no folder with a checkpoint. Give a checkpoint's file to --resume, or a "
        "model to --init.",
        folder.string());
  }
  note("warning: --load {} has no checkpoint", folder.string());
  return false;
}

void refuse_folder_as_checkpoint(const std::string& name) {
  if (!is_a_folder(name)) return;
  throw bad_input("{} is a folder. To go on with the run in it, give --resume auto --output-dir {}",
                  name, shell_word(name));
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
  for (const Setting& setting : all_flags()) {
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
  const fs::path recipe = checkpoint.parent_path() / "recipe.toml";
  return path_exists(recipe) &&
         std::ranges::any_of(read_config(recipe), [&](const ConfigEntry& entry) {
           return entry.key == "data-dir" && entry.values.size() == 1 &&
                  are_one_file(entry.values[0], data_dir);
         });
}

bool is_now_streamed(const std::string& before, const std::string& now) {
  const size_t mark = now.find(kStreamed);
  return mark != std::string::npos && before.starts_with(now.substr(0, mark) + "crc32");
}

// The flags whose values a new run would work out from its other flags, its data and its files.
std::set<std::string> derived_flags(const Settings& settings) {
  std::set<std::string> flags{"--global-batch-size", "--epochs", "--augment",
                              "--train-interpolation"};
  for (const Architecture& each : architectures()) {
    for (const auto& [flag, value] : each.defaults) flags.insert(flag);
  }
  for (const Setting& setting : all_flags()) {
    if (setting.part == Setting::model) flags.insert(setting.flag());
    if (settings.is_given(setting.key) && settings.origin(setting.key) != Origin::derived_before)
      flags.erase(setting.flag());
  }
  return flags;
}

// `inherited` is the checkpoint's recipe, with what a resume may change.
void refuse_changed_settings(const Settings& typed, const ModelDescription& saved,
                             const Recipe& inherited) {
  Texts changes;
  const auto wanted = settings_by_flag(typed.description, typed.recipe);
  for (const auto& [flag, value] : fixed_settings(saved, inherited)) {
    const Setting& setting = *std::ranges::find(all_flags(), flag, &Setting::flag);
    if (typed.is_given(setting.key) && wanted.at(flag) != value)
      changes.push_back(fmt::format("{} from {} to {}", flag, value, wanted.at(flag)));
  }
  if (changes.empty()) return;
  throw bad_input(
      "a resume cannot change {}. Leave that out, or start a new run from the checkpoint's "
      "weights with --init and another --output-dir.",
      fmt::join(changes, ", or "));
}

// `before` is the checkpoint's recipe.
void tell_of_new_end(const Run& run, const Recipe& before) {
  const Schedule& schedule = run.plan.schedule;
  const int64_t planned = run.plan.steps_within(before.epochs, before.max_steps);
  if (run.step() >= schedule.total_steps) {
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

void inherit_settings(Settings& settings, const RunRecord& saved) {
  const Settings typed = settings;
  Recipe& recipe = settings.recipe;
  recipe = saved.recipe;
  if (typed.is_given(Flag::epochs) || typed.is_given(Flag::max_steps)) {
    recipe.epochs = typed.recipe.epochs;
    recipe.max_steps = typed.recipe.max_steps;
  }
  // A teacher may move, since its checksum tells whether it is the same.
  std::vector free{Flag::batch_size, Flag::patience, Flag::grad_dtype, Flag::teacher_model_file,
                   Flag::teacher_model};
  if (typed.device == "cpu") free.push_back(Flag::precision);
  for (const Flag flag : free) {
    if (typed.is_given(flag)) row_of(flag).set(settings, row_of(flag).text(typed));
  }
  refuse_changed_settings(typed, saved.description, recipe);

  settings.description = saved.description;
  for (const Setting& setting : all_settings()) {
    if (setting.part == Setting::run) continue;
    if (!typed.is_given(setting.key)) settings.origins[setting.key] = Origin::checkpoint;
    // The description lacks the sizes that its model does not take, but a teacher may take them.
    const bool is_idle = !only_for(setting.flag(), saved.description.model).empty();
    if (setting.part == Setting::model && is_idle && setting.has_value(typed))
      setting.set(settings, setting.text(typed));
  }
  take_defaults(settings, saved.teacher_sizes);
  if (saved.data.find(kStreamed) != std::string::npos) settings.stream = true;
}

RunStart::RunStart(World& world, const Settings& settings) : world_(world), identity_(world) {
  std::string text;
  world.on_root([&] {
    find(settings);
    text = nlohmann::json(metadata_).dump();
  });
  world.broadcast(text);
  world.together([&] {
    const auto metadata = nlohmann::json::parse(text).get<Metadata>();
    if (!metadata.empty() && !checkpoint_) checkpoint_ = read_run({{}, metadata});
  });
}

bool RunStart::is_this_jobs(const fs::path& folder) const {
  if ((!identity_.is_restart() && identity_.agents.empty()) || !is_a_folder(folder)) return false;
  for (const fs::path& path : checkpoints_in(folder)) {
    const Metadata metadata = peek_metadata(open_file(path));
    if (!metadata.empty())
      return identity_.wrote(metadata, fs::exists(folder / "model.safetensors"));
  }
  return identity_.is_restart();  // which must not start anew over checkpoints that are damaged
}

void RunStart::open(const fs::path& path) {
  path_ = path;
  const OpenFile file = open_file(path);
  checkpoint_ = parse_checkpoint(file, path);
  metadata_ = peek_metadata(file);
}

void RunStart::find(const Settings& settings) {
  const bool automatic = settings.resume == "auto";
  const bool has_folder = !settings.output_dir.empty();
  const bool goes_on = automatic || (has_folder && is_this_jobs(settings.output_dir));
  if (goes_on || (has_folder && (identity_.is_restart() || !settings.resume.empty()))) {
    const fs::path path = has_folder ? fs::path(settings.output_dir) : folder_of_job();
    const bool exists = is_a_folder(path);
    // The lock is a file, and taking it removes what a crash has left.
    const bool locks = !settings.only_lists() && (exists || !settings.is_trial());
    if (locks) folder_.emplace(path, LockOwner::this_process(/*patience=*/kGrace));
    if (goes_on && exists && !checkpoints_in(path).empty()) {
      open_newest(path);
      if (folder_) folder_->adopt_run(path_);
      return;
    }
  }
  if (!automatic && !settings.resume.empty()) {
    refuse_folder_as_checkpoint(settings.resume);
    open(settings.resume);
  } else if (has_checkpoint_to_load(settings.load, settings.output_dir)) {
    open_newest(settings.load);
  }
  if (!folder_) return;
  if (checkpoint_) {
    if (folder_has_the_run_of(*checkpoint_)) return folder_->adopt_run(path_);
    if (settings.overwrite) return;
    throw bad_input(
        "{} holds another run than {}. Choose another --output-dir, or add --overwrite.",
        folder_->path().string(), path_.string());
  }
  if (folder_->holds_trained_model() && !settings.overwrite) {
    throw bad_input(
        "{} holds a trained model, but no checkpoint of this job. Choose another --output-dir, or "
        "add --overwrite to start again.",
        folder_->path().string());
  }
  note("no checkpoint in {} yet: starting anew", folder_->path().string());
}

void RunStart::open_newest(const fs::path& folder) {
  open_newest_checkpoint(folder, [&](const fs::path& path) { open(path); });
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

void RunStart::require_same_data(const std::string& fingerprint, const fs::path& data_dir,
                                 const Splits& images) const {
  if (!checkpoint_ || checkpoint_->record.data == fingerprint) return;
  const RunRecord& saved = checkpoint_->record;
  // Rank 0 alone can see the run's folder, and its refusal is all ranks'.
  if (images.was_read_otherwise && checkpoint_->is_of_old_readers &&
      (!world_.is_root() || may_be_same_files(saved.data, fingerprint, path_, data_dir))) {
    if (!world_.is_root()) return;
    return note(
        "warning: the checkpoint's data has {}, and this has {}. That is taken to be because "
        "this version reads such files more rightly, and the run goes on",
        saved.data, fingerprint);
  }
  if (is_now_streamed(saved.data, fingerprint) &&
      (saved.listing.empty() || saved.listing == std::to_string(images.listing))) {
    if (!world_.is_root()) return;
    return note(
        "warning: the images are now streamed, so their pixels are not checked against the "
        "checkpoint's");
  }
  throw bad_input(
      "a resume cannot change the data: the checkpoint's has {}, and this has {}. Give the run's "
      "--data_dir, with the files that it had.",
      saved.data, fingerprint);
}

RunRecord RunStart::record(const Settings& settings) const {
  const std::set<std::string> derived = derived_flags(settings);
  RunRecord record =
      checkpoint_ ? checkpoint_->record
                  : RunRecord{.init = absolute_model_name(settings.init), .derived = derived};
  // What the run derived at its first start counts as that, unless this start gives it.
  std::erase_if(record.derived, [&](const std::string& flag) { return !derived.contains(flag); });
  record.description = settings.description;
  record.recipe = settings.recipe;
  if (!settings.vocab_file.empty()) record.vocab_file = fs::absolute(settings.vocab_file);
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

OutputFolder* RunStart::folder(const Settings& settings) {
  if (settings.is_trial() && !folder_ && !is_a_folder(settings.output_dir)) return nullptr;
  const bool is_new_run = !folder_;
  if (is_new_run) folder_.emplace(settings.output_dir, LockOwner::this_process(/*patience=*/0));
  if (settings.overwrite) return &*folder_;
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

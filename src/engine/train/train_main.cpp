#include "engine/train/train_main.h"

#include "engine/core/json.h"
#include "engine/core/log.h"
#include "engine/dist/process.h"
#include "engine/train/broadcast.h"
#include "engine/train/trainer.h"

namespace ddp {
namespace {

constexpr const char* kGlobalBatchKey = "global batch";

class LossPrinter final : public Observer {
 public:
  void on_logged_step(Trainer& trainer, const StepMetrics& metrics) override {
    if (!trainer.replica().world.is_root()) return;
    print_line(stdout, fmt::format("Step {}, Loss: {:.4f}", metrics.step, metrics.train_loss));
  }

  void on_epoch(Trainer& trainer, const EpochMetrics& metrics) override {
    if (!trainer.replica().world.is_root()) return;
    std::string line = fmt::format("Epoch {}, Step {}, Loss: {:.4f}", metrics.epoch, metrics.step,
                                   metrics.train_loss);
    if (!std::isnan(metrics.test_accuracy))
      line += fmt::format(", Test accuracy: {:.4f}", metrics.test_accuracy);
    print_line(stdout, line);
  }
};

void refuse_bad_config(const ProgramConfig& config) {
  const StepConfig& step = config.step;
  if (step.device != "auto" && step.device != "cpu" && step.device != "cuda")
    throw bad_input("the device is {}. Choose auto, cpu or cuda.", step.device);
  if (step.precision != "fp32" && step.precision != "tf32" && step.precision != "bf16")
    throw bad_input("the precision is {}. Choose fp32, tf32 or bf16.", step.precision);
  if (step.micro_batch_size < 1 || step.global_batch_size < 0)
    throw bad_input("a batch must have at least one sample.");
  if (!std::isfinite(config.schedule.lr) || config.schedule.lr < 0)
    throw bad_input("the learning rate is {}. Give a number of 0 or more.", config.schedule.lr);
  if (config.epochs < 0 || config.max_steps < 0 || (config.epochs == 0 && config.max_steps == 0))
    throw bad_input("a run must have at least one epoch or step.");
  if (std::min({config.checkpoint_every, config.log_every, config.eval_every}) < 0)
    throw bad_input("the steps between two lines, tests or checkpoints cannot be negative.");
  if (config.resume == "auto" && config.output_dir.empty())
    throw bad_input("the newest checkpoint is to be resumed, so name the run's output folder.");
}

// Where a run writes, and from which checkpoint it goes on. Only rank 0 has one.
struct RunFiles {
  explicit RunFiles(const ProgramConfig& config) {
    const bool is_automatic = config.resume == "auto";
    if (!is_automatic && !config.resume.empty()) open(config.resume);
    // The lock's holder may be this run's earlier start, which is ending.
    const double patience = config.resume.empty() ? 0 : kGrace;
    folder = std::make_unique<RunFolder>(config.output_dir, LockOwner::this_process(patience));
    const fs::path output = folder->path();
    if (is_automatic && !checkpoints_in(output).empty())
      open_newest_checkpoint(output, [&](const fs::path& candidate) { open(candidate); });

    if (!path.empty() && fs::equivalent(path.parent_path() / ".", output)) {
      folder->adopt_run(path);
      return;
    }
    if (config.overwrite) return;
    if (is_automatic && folder->holds_trained_model()) {
      throw bad_input("{} holds a trained model, but no checkpoint. Choose another output folder.",
                      output.string());
    }
    if (!is_automatic && folder->holds_earlier_run())
      throw bad_input("{} already holds a run.", output.string()).with(advice::kKeepEarlierRun);
  }

  void open(const fs::path& candidate) {
    if (fs::is_directory(candidate))
      throw bad_input("{} is a folder. Resume from a checkpoint in it, or by auto.",
                      candidate.string());
    const OpenFile opened = open_file(candidate);
    try {
      file = read_safetensors(opened);
      read_checkpoint(file);
    } catch (const Error& error) {
      throw bad_input("cannot resume from {}: {}.", candidate.string(), error.what());
    }
    path = candidate;
  }

  std::unique_ptr<RunFolder> folder;
  fs::path path;  // of the checkpoint; empty for a new run
  TensorFile file;
};

// Every rank gets rank 0's record of the run, without the tensors.
std::optional<Checkpoint> share_checkpoint(World& world, TensorFile file) {
  std::string text = nlohmann::json(file.metadata).dump();
  world.broadcast(text);
  file.metadata = nlohmann::json::parse(text).get<Metadata>();
  if (file.metadata.empty()) return std::nullopt;
  return read_checkpoint(std::move(file));
}

// Returns the global batch that the run had.
int require_same_run(Metadata saved, const Metadata& wanted) {
  const int batch = std::atoi(saved[kGlobalBatchKey].c_str());
  if (batch < 1) throw bad_input("cannot resume from the checkpoint: another program wrote it.");
  for (const auto& [key, value] : wanted) {
    if (saved[key] == value) continue;
    throw bad_input("a resume cannot change the {} from {} to {}. Repeat the run's own settings.",
                    key, saved[key], value);
  }
  return batch;
}

void refuse_files_in_the_way(const fs::path& folder, const TrainingSetup& setup) {
  for (const auto& [name, text] : setup.files) {
    const fs::path path = folder / name;
    if (fs::exists(path) && read_file(path) != text)
      throw bad_input("{} would be replaced.", path.string()).with(advice::kMoveFileAway);
  }
}

void set_first_weights(Model& model, const TrainingSetup& setup, uint64_t seed) {
  if (setup.first_weights.empty()) return model.draw_weights(seed);
  const OpenFile file = open_file(setup.first_weights);
  try {
    model.load_state_dict(setup.adapt_weights(read_safetensors(file).tensors));
  } catch (const Error& error) {
    throw bad_input("cannot load {}: {}.", setup.first_weights, error.what());
  }
}

void train_in_world(World& world, ProgramConfig config, TimeLimit time_limit,
                    const std::function<TrainingSetup()>& set_up) {
  TrainingSetup setup;
  world.together([&] {
    refuse_bad_config(config);
    setup = set_up();
  });
  int& batch = config.step.global_batch_size;
  const bool is_batch_given = batch != 0;
  if (!is_batch_given) {
    const int64_t of_all_ranks = int64_t{config.step.micro_batch_size} * world.size();
    batch = static_cast<int>(std::min<int64_t>(of_all_ranks, INT_MAX));
  }

  Device device(world, config.step, *setup.task, batch);
  if (!device.is_gpu() && config.step.precision != "fp32")
    throw SharedError(bad_input("{} needs a GPU.", config.step.precision).with(advice::kUseFp32));
  device.announce();
  Communicator& communicator = device.connect();
  const Replica replica = device.replica();
  Loaders data;
  world.together([&] { data = setup.make_loaders(replica.backend); });
  const int samples = data.train->count();
  const std::vector<std::string> sets = world.gather(fmt::format("{} {}", samples, data.checksum));
  if (std::ranges::count(sets, sets[0]) != world.size())
    throw SharedError(bad_input("the ranks have different training samples. Give all the same."));
  if (samples == 0) throw SharedError(bad_input("there is no sample to train on."));
  batch = std::min(batch, samples);
  config.checkpoint_metadata["number of samples"] = std::to_string(samples);
  config.checkpoint_metadata["training set's checksum"] = data.checksum;
  config.checkpoint_metadata["seed"] = std::to_string(config.seed);
  config.checkpoint_metadata["order of samples"] = config.shuffles ? "shuffled" : "unshuffled";
  config.checkpoint_metadata["learning rate"] = fmt::to_string(config.schedule.lr);
  if (is_batch_given) config.checkpoint_metadata[kGlobalBatchKey] = std::to_string(batch);
  config.checkpoint_metadata.merge(setup.identity);

  // The folder comes last, so that bad input leaves none behind.
  std::optional<RunFiles> files;
  world.on_root([&] {
    if (config.resume.empty()) set_first_weights(replica.model, setup, config.seed);
    files.emplace(config);
    if (!config.resume.empty() && files->path.empty())
      set_first_weights(replica.model, setup, config.seed);
  });
  RunFolder* folder = files ? files->folder.get() : nullptr;
  std::optional<Checkpoint> checkpoint =
      share_checkpoint(world, files ? std::move(files->file) : TensorFile());
  if (checkpoint) {
    world.together(
        [&] { batch = require_same_run(checkpoint->metadata, config.checkpoint_metadata); });
  } else {
    broadcast(world, replica.backend, replica.model);
  }
  config.checkpoint_metadata[kGlobalBatchKey] = std::to_string(batch);
  if (!config.overwrite) world.on_root([&] { refuse_files_in_the_way(folder->path(), setup); });

  LossPrinter printer;
  Trainer trainer({.device = device,
                   .communicator = communicator,
                   .task = *setup.task,
                   .data = std::move(data),
                   .folder = folder,
                   .observer = printer,
                   .time_limit = time_limit},
                  config, RunPlan(config, samples));
  if (files) note("global batch {}; output: {}", batch, folder->path().string());
  if (checkpoint) {
    if (files)
      note("resuming from {}: step {}", files->path.string(), checkpoint->progress.state.step);
    trainer.resume(std::move(*checkpoint));
    if (files && trainer.run().steps_left() <= 0)
      note("the run has done its {}; more epochs or steps would extend it",
           count_of(trainer.run().step(), "step"));
  }
  trainer.train();
  world.on_root([&] {
    for (const auto& [name, text] : setup.files) folder->save(name, text);
    note("{}", trainer.times().line());
  });
}

}  // namespace

int train_on_rank(const ProgramConfig& config, const std::function<TrainingSetup()>& set_up) {
  return run_rank(
      {.rendezvous = {.timeout = config.timeout, .wording = config.wording}},
      [&](World& world, TimeLimit limit) { train_in_world(world, config, limit, set_up); });
}

}  // namespace ddp

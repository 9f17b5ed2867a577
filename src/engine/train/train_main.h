// The entry point of a program that trains one model.
#pragma once

#include "engine/core/error.h"
#include "engine/dist/prepare_process.h"
#include "engine/train/config.h"
#include "engine/train/task.h"

namespace ddp {

// What is trained, and on what.
struct TrainingSetup {
  std::shared_ptr<const Task> task;
  std::function<Loaders(Backend&)> make_loaders;

  // A new run starts from this safetensors file, if there is one, and else from random weights.
  std::string first_weights{};
  std::function<StateDict(const StateDict&)> adapt_weights = std::identity();

  std::map<std::string, std::string> files{};  // by their names, to lie beside the final model
  Metadata identity{};                         // joins the config's checkpoint_metadata
};

// The global batch is by default a micro-batch for each rank, and on a resume the checkpoint's.
// A resume refuses another data set, order, seed, learning rate or checkpoint_metadata.
struct ProgramConfig : TrainConfig {
  std::string output_dir{};  // by default a new folder under runs/
  std::string resume{};      // a checkpoint, or "auto" for the newest valid one in output_dir
  bool overwrite = false;    // whether an earlier run in output_dir may be replaced
  double timeout = 300;      // the longest wait for a silent rank, in seconds
  Wording wording{};         // for messages that should name the program's flags
};

// train_main() in a process that is prepared.
int train_on_rank(const ProgramConfig& config, const std::function<TrainingSetup()>& set_up);

// Joins the launcher's other ranks, calls set_up() on each, trains, and returns the exit status.
// An error on any rank, also in set_up(), is printed once. A stop signal saves a checkpoint.
inline int train_main(const ProgramConfig& config, const std::function<TrainingSetup()>& set_up) {
  prepare_process();
  return train_on_rank(config, set_up);
}

}  // namespace ddp

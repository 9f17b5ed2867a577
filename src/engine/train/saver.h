#pragma once

#include "engine/core/stopwatch.h"
#include "engine/train/optimizer_state.h"
#include "engine/train/plan.h"
#include "engine/train/verifier.h"

namespace ddp {

// Keeps a run in its folder, and brings it back. All ranks make these calls together, and rank 0
// alone writes: the replicas are equal, so its own is the run.
class Saver {
 public:
  // `folder` is null on all ranks but 0. With a verifier, only what that has passed is saved.
  Saver(Replica replica, OptimizerState optimizer, const TrainConfig& config, Run& run,
        RunFolder* folder, Verifier* verifier)
      : replica_(replica),
        optimizer_(optimizer),
        config_(config),
        run_(run),
        folder_(folder),
        verifier_(verifier) {}

  // See Trainer::resume().
  void resume(Checkpoint checkpoint, bool saves_again);

  void save_checkpoint();
  void save_step(const StepMetrics& metrics);
  void save_epoch();
  void save_model();
  void save_batch(StateDict tensors);

  // The ways in which a run ends early, with where to go on from.
  SharedError stopped(std::string_view reason) const;
  Error failed_to_load(const Error& cause) const;
  SharedError diverged(std::string_view what) const;

  double longest_save() const { return longest_save_; }  // seconds

 private:
  void save_verified(const std::function<void()>& write);
  void write_checkpoint();
  void load(Checkpoint& checkpoint);
  bool latest_is_best() const;
  StateDict finite(StateDict weights) const;
  TensorFile result_file() const;

  Replica replica_;
  World& world_ = replica_.world;
  OptimizerState optimizer_;
  const TrainConfig& config_;
  Run& run_;
  RunFolder* folder_;
  Verifier* verifier_;
  StateDict best_;          // of the whole epochs, in a file that is held open
  int64_t best_step_ = 0;   // 0 where it is not known
  int64_t saved_step_ = 0;  // of this process's latest checkpoint
  Stopwatch since_save_;
  double longest_save_ = 0;
};

}  // namespace ddp

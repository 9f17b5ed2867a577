#pragma once

#include "engine/core/progress.h"
#include "engine/launch/stop.h"
#include "engine/train/evaluation.h"
#include "engine/train/profiler.h"
#include "engine/train/saver.h"
#include "engine/train/stragglers.h"

namespace ddp {

// The training loop. Every rank runs it, and takes the same turns in it.
class Trainer {
 public:
  // `folder` is null on all ranks but 0, and `verifier` without --verify-every.
  Trainer(Replica replica, Communicator& communicator, const Task& task, Loaders data, Run run,
          Options options, TimeLimit time_limit, RunFolder* folder, Optimizer& optimizer,
          Verifier* verifier);

  void resume(Checkpoint checkpoint) { saver_.resume(std::move(checkpoint)); }
  void run();

  // Takes the first step, and saves nothing.
  void try_step();

  // What the ranks exchange in a step, for the user.
  std::string exchange() const;

 private:
  void start_epoch();
  void train_burst();
  void check_burst();
  double load(int samples);
  void step(int global_batch_size);
  void show(Progress& bar) const;
  void log_step();
  void finish_epoch();
  void stop_if_asked();
  void save_report();
  Evaluation test(Loader* data, EvaluationPlan plan = {});
  Evaluation test_keeping_answers();

  Replica replica_;
  World& world_ = replica_.world;
  Communicator& communicator_;
  const Task& task_;
  Loaders data_;
  Options options_;
  TimeLimit time_limit_;
  Run run_;
  const Recipe& recipe_ = run_.record.recipe;
  StepState& state_ = run_.progress.state;
  std::shared_ptr<StepState> backend_state_;
  Verifier* verifier_;
  StragglerWatch stragglers_;
  Profiler profiler_;  // with the reducer inside
  Saver saver_;
  std::optional<std::vector<Answer>> answers_;  // of the final model
  std::function<void(int64_t)> replay_steps_;   // of a whole global batch each
  int64_t burst_steps_ = 1;
  double burst_seconds_ = 0;  // the latest's; 0 until this process has trained
  double late_loading_seconds_ = 0;
  bool told_of_slow_loading_ = false;
};

}  // namespace ddp

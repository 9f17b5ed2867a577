#pragma once

#include "engine/core/progress.h"
#include "engine/launch/stop.h"
#include "engine/train/device.h"
#include "engine/train/evaluation.h"
#include "engine/train/profiler.h"
#include "engine/train/saver.h"
#include "engine/train/stragglers.h"

namespace ddp {

class Trainer;

// What a program adds to the loop, such as its console lines. Every rank's observer gets the same
// calls, so it may make collective calls of its own.
class Observer {
 public:
  virtual ~Observer() = default;

  // Once the step's line, or the epoch's checkpoint and line, are saved. Where saving runs beside
  // training, the model may be some steps past the epoch's end by then.
  virtual void on_logged_step(Trainer& /*trainer*/, const StepMetrics& /*metrics*/) {}
  virtual void on_epoch(Trainer& /*trainer*/, const EpochMetrics& /*metrics*/) {}

  // What gets the model's outputs in the run's last test, if anything.
  virtual OutputVisitor last_test_visitor() { return {}; }

  // Once the final model is saved, or the checkpoint of a run that is asked to stop.
  virtual void on_finish(Trainer& /*trainer*/) {}
  virtual void on_stop(Trainer& /*trainer*/) {}
};

// The training loop. All ranks make one, and make its calls together.
class Trainer {
 public:
  struct Parts {
    Device& device;
    Communicator& communicator;
    const Task& task;
    Loaders data;
    RunFolder* folder;  // null on all ranks but 0
    Observer& observer;
    TimeLimit time_limit{};
  };
  Trainer(Parts parts, TrainConfig config, const RunPlan& plan);

  // Goes back to a checkpoint of this run, and puts the folder's files as they were then. Only rank
  // 0's needs its tensors. With `saves_again`, it is saved again with this start's metadata.
  void resume(Checkpoint checkpoint, bool saves_again = false) {
    saver_->resume(std::move(checkpoint), saves_again);
  }

  void train();

  // Writes the model as it stands into that file of the folder.
  void save_weights(const std::string& name) { saver_->save_model(name); }

  // Takes the first step, and saves nothing.
  void try_step();

  // Scores the test set, if there is one.
  Evaluation test(const OutputVisitor& visit = {}) { return score(test_, visit); }

  const Run& run() const { return run_; }
  const Replica& replica() const { return replica_; }
  TimeSplit& times() { return times_; }
  std::vector<RankTimes> gather_times() const { return profiler_->gather_times(); }

  // What the ranks exchange in a step, for the user.
  std::string exchange() const;

 private:
  void train_epoch();
  void start_epoch();
  void train_burst();
  void check_burst();
  double load(int samples);
  int common_rows() const;
  void replay_steps(int64_t steps);
  void step(int global_batch_size);
  int64_t count_tokens(int64_t steps, int global_batch_size);
  void show_progress();
  void log_step();
  void finish_epoch();
  void stop_if_asked();
  Evaluation score(std::optional<Evaluator>& set, const OutputVisitor& visit = {});

  Replica replica_;
  World& world_ = replica_.world;
  Communicator& communicator_;
  const Task& task_;
  Loaders data_;
  Observer& observer_;
  TimeLimit time_limit_;
  TimeSplit times_{time_limit_.spent()};
  const TrainConfig config_;
  Run run_;
  StepState& state_ = run_.progress.state;
  std::shared_ptr<StepState> backend_state_;
  std::unique_ptr<Optimizer> optimizer_;
  std::unique_ptr<Verifier> verifier_;  // optional
  std::optional<Step> step_;
  std::unique_ptr<Profiler> profiler_;
  std::optional<Evaluator> test_, validation_;
  std::unique_ptr<Saver> saver_;
  std::optional<Progress> bar_;  // during an epoch
  StragglerWatch stragglers_;
  // Of a step of a whole global batch, by common_rows().
  std::map<int, std::function<void(int64_t)>> recordings_;
  int queued_position_ = 0;     // of the next step to be queued
  int64_t epoch_tokens_ = 0;    // that this process has trained on
  double earlier_seconds_ = 0;  // that earlier processes have spent on this epoch
  int64_t burst_steps_ = 1;
  double burst_seconds_ = 0;             // of the latest burst; 0 until this process has trained
  double steps_samples_per_second_ = 0;  // in that burst, without its loading
  double late_loading_seconds_ = 0;
  bool told_of_slow_loading_ = false;
};

}  // namespace ddp

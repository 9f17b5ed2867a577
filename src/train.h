#pragma once

#include "dist/stop.h"
#include "output/formats.h"
#include "output/run_folder.h"
#include "profiler.h"

namespace ddp {

struct TrainOptions {
  bool reference = false;
  double bucket_mb = 25;
  int64_t checkpoint_every = 0;  // steps; 0: after each epoch only
  int64_t log_every = 0;         // steps; 0: never
  int64_t eval_every = 0;
  TimeLimit time_limit;
  std::string trace;  // a file
  bool no_sync = false;
  std::string command;  // as the user typed it

  size_t bucket_floats() const {
    return static_cast<size_t>(bucket_mb * (1 << 20) / sizeof(float));
  }
};

class Trainer {
 public:
  // `folder` is null on all ranks but 0.
  Trainer(Replica replica, Communicator& communicator, const Splits& data, RunRecord record,
          TrainOptions options, RunFolder* folder);

  // Goes back to a checkpoint of this run, and puts the folder's files as they were then.
  void resume(Checkpoint checkpoint);

  void run();

 private:
  // The loop, in train.cpp:
  bool epoch_is_recorded() const;
  bool epoch_goes_on() const;
  bool out_of_steps() const { return state_.step >= plan_.schedule.total_steps; }
  bool is_due(int64_t period) const { return period != 0 && state_.step % period == 0; }
  void start_epoch();
  void step(int slice, Timeline* timeline = nullptr);
  void train_burst();
  Evaluation evaluate(const PlacedData& data, EvaluationPlan plan = {});
  Evaluation evaluate_for_report();
  std::optional<Evaluation> validate();
  void log_step();
  void finish_epoch();

  // Saving and stopping, in train_saving.cpp:
  void stop_if_asked();
  void save_epoch();
  void save_end();
  void save_report();
  void save_checkpoint();
  bool latest_is_best() const;
  Tensors finite_weights() const;
  Error diverged(std::string_view what) const;

  Replica replica_;
  World& world_ = replica_.world;
  Profiler profiler_;
  RunRecord record_;
  const Recipe& recipe_ = record_.recipe;
  TrainOptions options_;
  RunFolder* folder_;
  RunPlan plan_;
  Optimizer optimizer_;
  PlacedData train_;
  Dataset test_images_;
  PlacedData test_;
  std::optional<PlacedData> validation_;
  std::shared_ptr<StepState> backend_state_;
  RunProgress progress_;
  StepState& state_ = progress_.state;  // the copy on the host, up to date between bursts
  std::function<void()> full_step_;
  Tensors best_;                 // of the whole epochs, on rank 0
  std::vector<Answer> answers_;  // of the final model
  int64_t saved_step_ = 0;       // by this process
  int64_t burst_steps_ = 1;
  double burst_seconds_ = 0;  // the latest's; 0 until this process has trained
  double save_seconds_ = 0;   // the longest's
};

}  // namespace ddp

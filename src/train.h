#pragma once

#include "output/formats.h"
#include "output/run_folder.h"
#include "replica.h"

namespace ddp {

struct TrainOptions {
  bool reference = false;
  double bucket_mb = 25;
  int64_t checkpoint_every = 0;  // steps; 0: after each epoch only
  int64_t log_every = 0;         // steps; 0: never
  int64_t eval_every = 0;
};

class Trainer {
 public:
  // `folder` is null on all ranks but 0.
  Trainer(Replica replica, Communicator& communicator, const Splits& data, RunRecord record,
          TrainOptions options, RunFolder* folder);

  void run();

 private:
  void start_epoch();
  bool epoch_goes_on() const;
  bool out_of_steps() const;
  bool is_due(int64_t period) const;
  void step(int slice);
  double train_burst();
  Evaluation evaluate(const PlacedData& data) const;
  std::optional<Evaluation> validate() const;
  void log_step();
  void finish_epoch(double train_seconds);
  void save_checkpoint();
  Tensors finite_weights() const;
  Error diverged(std::string_view what) const;

  Replica replica_;
  Communicator& communicator_;
  RunRecord record_;
  const Recipe& recipe_ = record_.recipe;
  TrainOptions options_;
  RunFolder* folder_;
  RunPlan plan_;
  Optimizer optimizer_;
  PlacedData train_;
  PlacedData test_;
  std::optional<PlacedData> validation_;
  std::shared_ptr<StepState> backend_state_;
  StepState state_;  // its copy on the host, up to date between bursts
  std::function<void()> full_step_;
  int64_t epoch_ = 0;
  int64_t burst_steps_ = 1;
};

}  // namespace ddp

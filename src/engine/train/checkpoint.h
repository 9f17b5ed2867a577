// What a checkpoint holds. docs/files.md describes it for its readers.
#pragma once

#include "engine/core/error.h"
#include "engine/core/safetensors.h"
#include "engine/ops/batch.h"
#include "engine/train/metrics.h"

namespace ddp {

// Where a run stands. It is the same on every rank.
struct RunProgress {
  int64_t epoch = 0;
  StepState state{};         // within that epoch, or at its end
  double train_seconds = 0;  // of that epoch
  bool line_is_due = false;  // steps.jsonl has yet to get this step's line
  double data_wait_seconds = 0;
};

struct Checkpoint {
  Metadata metadata{};  // the program's own
  std::vector<EpochMetrics> metrics{};
  RunProgress progress{};
  StateDict weights{};
  StateDict optimizer{};
  StateDict average{};              // the moving average of the weights, if one is kept
  std::optional<StateDict> best{};  // of the whole epochs so far. Version 0.1.0 left it out
  bool best_is_latest = false;

  // What is tested and saved as the model.
  const StateDict& result() const { return average.empty() ? weights : average; }
};

TensorFile checkpoint_file(Checkpoint checkpoint);

// These errors' messages continue "cannot resume from FILE: ".
Checkpoint read_checkpoint(TensorFile file);
Error damaged_checkpoint();

// The model among the tensors of a checkpoint or of a model's file.
StateDict model_tensors(StateDict tensors);

}  // namespace ddp

// What a program tells the engine about its training.
#pragma once

#include <optional>
#include <string>

#include "engine/core/safetensors.h"
#include "engine/ops/update.h"

namespace ddp {

// What one step does, and where. It is enough to make a replica, its optimizer and its reducer.
struct StepConfig {
  std::string device = "auto";     // or cpu or cuda
  std::string precision = "fp32";  // on a GPU also tf32 or bf16
  int threads = 0;                 // of a rank. With 0, as many as help

  int micro_batch_size = 64;  // the most samples that a rank takes at once
  int global_batch_size = 0;  // the samples of a step
  bool trains = true;         // otherwise the model needs no memory for backward
  bool only_lists = false;    // the step is to be listed and never run, so nothing gets memory
  UpdateRule update{};
  std::optional<double> ema_decay{};  // a moving average of the weights is then tested and saved

  bool reference = false;     // the plain, slow path: no fusion, no graph, one all-reduce
  bool reproducible = false;  // the same bits on any number of ranks and threads
  int64_t verify_every = 0;   // steps between two comparisons of the ranks; 0 is never
  bool no_sync = false;       // only the loss is all-reduced, so the replicas drift apart
  bool shard_optimizer = false;
  Tensor::Type gradient_type = Tensor::f32;  // on the way between ranks
  std::optional<size_t> bucket_floats{};     // by default the communicator's choice

  // For messages: the program's name and version, and what to lower if not even one sample fits in
  // memory.
  std::string program = "this program";
  std::string size_settings = "the model's size";

  // Whether gradients go by a reduce-scatter of our own, and not by a library's all-reduce.
  bool scatters() const { return reproducible || shard_optimizer || gradient_type == Tensor::bf16; }
};

// A whole run. A limit or a period of 0 means none.
struct TrainConfig {
  StepConfig step{};

  int64_t epochs = 0;
  int64_t max_steps = 0;
  int64_t patience = 0;  // the epochs without a new best after which the run ends
  uint64_t seed = 0;
  bool shuffles = true;
  bool drop_last = false;  // leaves out an epoch's last global batch if it is short

  // With this, each step takes a whole global batch, as one pass over the samples runs on into the
  // next. What the loop calls an epoch, with a test at its end, is then so many steps.
  int64_t steps_per_epoch = 0;

  // The plan works out its total_steps, and adds these two to its warm-up.
  Schedule schedule{};
  double warmup_epochs = 0;
  double warmup_fraction = 0;  // of the schedule's steps

  // In steps. The last two write a line to steps.jsonl, and the last adds the test scores to it.
  int64_t checkpoint_every = 0;
  int64_t log_every = 0;
  int64_t eval_every = 0;

  int64_t dump_batches = 0;  // the first so many global batches are saved as the model gets them
  std::string trace_file{};  // for a trace of a few steps

  // The program's own, which the engine only stores. A checkpoint gets both.
  Metadata model_metadata{{"format", "pt"}};
  Metadata checkpoint_metadata{};
};

}  // namespace ddp

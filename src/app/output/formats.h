// What the files of a run hold. docs/files.md describes it for their readers.
#pragma once

#include <optional>

#include "app/settings/settings.h"
#include "engine/core/safetensors.h"
#include "engine/ops/batch.h"

namespace ddp {

// Of a loss that is a sum, by their names in metrics.jsonl.
using LossTerms = std::map<std::string, double>;

// Means over the samples.
struct Evaluation {
  double loss = 0;
  double accuracy = 0;
  std::optional<double> top5{};  // with more than five classes
  LossTerms terms{};
};

struct EpochMetrics {
  int64_t epoch;
  int64_t step;
  double train_loss;
  double test_loss;  // NaN, and null in a file, where there is nothing to test on
  double test_accuracy;
  double lr;
  int world_size;
  std::string device;
  double samples_per_second;
  double train_seconds;
  std::optional<Evaluation> validation{};
  std::optional<double> test_top5{};
  std::optional<double> data_wait_seconds{};  // part of train_seconds
  LossTerms terms{};

  // What picks the best model. Without a test, it is the latest.
  double accuracy() const {
    if (std::isnan(test_accuracy)) return static_cast<double>(step);
    return validation ? validation->accuracy : test_accuracy;
  }
};

struct StepMetrics {
  int64_t epoch;
  int64_t step;
  double train_loss;  // of this one step
  double lr;
  std::optional<Evaluation> test{};
  std::optional<Evaluation> validation{};
  LossTerms terms{};
};

// What a run is, and how it has done.
struct RunRecord {
  ModelDescription description{};
  Recipe recipe{};
  std::string data{};  // a fingerprint
  std::vector<EpochMetrics> metrics{};
  std::string init{};        // the file of its first weights, if any
  std::string job{};         // the launcher's name for the job that last trained it, if any
  std::string agents{};      // the same for torchrun's agents
  std::string listing{};     // as Splits has it; empty before version 0.4.0
  std::string teacher{};     // a checksum, if there is one
  std::string arithmetic{};  // with --reproducible: what else its bits depend on
  std::string vocab_file{};  // for recipe.toml. The vocabulary itself is in the description
  std::map<std::string, std::string> teacher_sizes{};  // by the flags that only the teacher takes
  std::set<std::string> derived{};  // the flags whose values the run worked out, for recipe.toml
};

// Where a run stands. No part of it is a rank's own.
struct RunProgress {
  int64_t epoch = 0;
  StepState state;           // within that epoch, or at its end
  double train_seconds = 0;  // of that epoch
  bool line_is_due = false;  // steps.jsonl has yet to get this step's
  double data_wait_seconds = 0;
};

struct Checkpoint {
  RunRecord record;
  RunProgress progress;
  StateDict weights;
  StateDict optimizer;
  std::optional<StateDict> best;  // of the whole epochs so far, if any. Version 0.1.0 left it out
  bool best_is_latest = false;
  bool is_of_old_readers = false;  // written before 0.4.0, which corrected how some data is read
  StateDict average{};             // with --model-ema

  // What is evaluated and saved as the model.
  const StateDict& result() const { return average.empty() ? weights : average; }
};

std::string metrics_lines(std::span<const EpochMetrics> metrics);
std::string epoch_line(const EpochMetrics& metrics);  // for stdout
std::string terms_text(const LossTerms& terms);       // to follow the loss in such a line
std::string step_line(const StepMetrics& metrics);

// The lines of steps.jsonl up to that step's, without one that is cut short.
std::string step_lines_until(const std::string& lines, int64_t step);

// Each flag of the description and the recipe, with its value as JSON.
std::map<std::string, std::string> settings_by_flag(const ModelDescription& description,
                                                    const Recipe& recipe);

// The same as lines; equal for runs that learn the same.
std::string settings_text(const ModelDescription& description, const Recipe& recipe);

TensorFile model_file(StateDict weights, const ModelDescription& description);

TensorFile checkpoint_file(Checkpoint checkpoint);

struct SavedModel {
  StateDict weights;
  std::optional<ModelDescription> description;  // PyTorch's files have none
  bool is_pretrained = false;                   // then that is from a config.json
};

// From a model file or a checkpoint. An error's message continues "cannot load FILE: ".
SavedModel read_model(TensorFile file);

// With the same kind of message.
Checkpoint read_checkpoint(TensorFile file);

// By the header alone, since a later format may have other tensors and checksums.
bool is_newer_format(const OpenFile& file);

}  // namespace ddp

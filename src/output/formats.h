// What the files of a run hold. docs/files.md describes it for their readers.
#pragma once

#include <optional>

#include "nn/backend.h"
#include "output/safetensors.h"
#include "recipe.h"

namespace ddp {

struct EpochMetrics {
  int64_t epoch;
  int64_t step;
  double train_loss;
  double test_loss;
  double test_accuracy;
  double lr;
  int world_size;
  std::string device;
  double samples_per_second;
  double train_seconds;
  std::optional<Evaluation> validation{};

  // What picks the best model.
  double accuracy() const { return validation ? validation->accuracy : test_accuracy; }
};

struct StepMetrics {
  int64_t epoch;
  int64_t step;
  double train_loss;  // of this one step
  double lr;
  std::optional<Evaluation> test{};
  std::optional<Evaluation> validation{};
};

// What a checkpoint holds besides tensors.
struct RunRecord {
  ModelDescription description;
  Recipe recipe;
  std::string data;  // a fingerprint
  std::vector<EpochMetrics> metrics;
};

std::string metrics_lines(const std::vector<EpochMetrics>& metrics);
std::string step_line(const StepMetrics& metrics);

// The description and the recipe as JSON; equal for runs that learn the same.
std::string settings_text(const ModelDescription& description, const Recipe& recipe);

TensorFile model_file(Tensors weights, const ModelDescription& description);

// `state` stands within `epoch`; its position is the epoch's sample count once that epoch is
// trained.
TensorFile checkpoint_file(Tensors weights, const Tensors& optimizer, const RunRecord& record,
                           int64_t epoch, const StepState& state);

struct SavedModel {
  Tensors weights;
  std::optional<ModelDescription> description;  // PyTorch's files have none
};

// From a model file or a checkpoint. An error's message continues "cannot load FILE: ".
SavedModel read_model(TensorFile file);

// From a checkpoint, with the same kind of message.
RunRecord read_record(const TensorFile& file);

}  // namespace ddp

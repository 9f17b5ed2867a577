// What the files of a run hold. docs/files.md describes it for their readers.
#pragma once

#include <optional>

#include "app/settings/settings.h"
#include "engine/train/checkpoint.h"

namespace ddp {

// What a run is. Its checkpoints carry this as metadata.
struct RunRecord {
  ModelDescription description{};
  Recipe recipe{};
  std::string data{};        // a fingerprint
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

// A checkpoint, with the record that its metadata holds.
struct SavedRun : Checkpoint {
  RunRecord record{};
  bool is_of_old_readers = false;  // written before 0.4.0, which corrected how some data is read
};

std::string epoch_line(const EpochMetrics& metrics);  // for stdout
std::string terms_text(const LossTerms& terms);       // to follow the loss in such a line

// To end such a line. Empty unless it differs much from the accuracy.
std::string balanced_accuracy_text(double accuracy, std::optional<double> balanced);

// The best epoch, its score and the set that gave it.
std::string best_epoch_text(std::span<const EpochMetrics> metrics);

// Each flag of the description and the recipe, with its value as JSON.
std::map<std::string, std::string> settings_by_flag(const ModelDescription& description,
                                                    const Recipe& recipe);

// The same as lines; equal for runs that learn the same.
std::string settings_text(const ModelDescription& description, const Recipe& recipe);

TensorFile model_file(StateDict weights, const ModelDescription& description);

Metadata metadata_of(const RunRecord& record);

struct SavedModel {
  StateDict weights;
  std::optional<ModelDescription> description;  // PyTorch's files have none
  bool is_pretrained = false;                   // then that is from a config.json

  bool is_ours() const { return description && !is_pretrained; }  // a run of this program wrote it
};

// From a model file or a checkpoint. An error's message continues "cannot load FILE: ".
SavedModel read_model(TensorFile file);

// With the same kind of message.
SavedRun read_run(TensorFile file);

// By the header alone, since a later format may have other tensors and checksums.
bool is_newer_format(const OpenFile& file);

}  // namespace ddp

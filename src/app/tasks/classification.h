#pragma once

#include "app/settings/settings.h"
#include "engine/train/task.h"

namespace ddp {

// Each image has one right class.
class Classification : public Task {
 public:
  Classification(ModelDescription description, Recipe recipe)
      : description_(std::move(description)), recipe_(std::move(recipe)) {}

  Inputs inputs(Tape& tape) const override;
  Tensor forward(Tape& tape) const override;
  Evaluation metrics(std::span<const Sums> scores, int count) const override;

 protected:
  Variable logits_of(Variable images) const;
  void add_label_loss(Variable logits, Tensor labels, float weight = 1) const;

  ModelDescription description_;
  Recipe recipe_;

 private:
  std::pair<Variable, Variable> gather(Tape& tape, bool of_partners) const;
};

std::vector<float> softmax(std::span<const float> logits);

// Their indices, the likeliest first.
std::vector<int> ranking_of(std::span<const float> probabilities);

}  // namespace ddp

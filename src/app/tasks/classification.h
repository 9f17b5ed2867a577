#pragma once

#include "app/settings/settings.h"
#include "engine/train/classification_task.h"

namespace ddp {

// Classification by the model of a description, with the recipe's augmentation and loss.
class Classification : public ClassificationTask {
 public:
  Classification(const ModelDescription& description, const Recipe& recipe);

  Inputs inputs(Tape& tape) const override;

 protected:
  Recipe recipe_;

 private:
  Gather gather_augmented(Tape& tape, bool of_partners) const;

  int classes_;
};

std::vector<float> softmax(std::span<const float> logits);

// Their indices, the likeliest first.
std::vector<int> ranking_of(std::span<const float> probabilities);

}  // namespace ddp

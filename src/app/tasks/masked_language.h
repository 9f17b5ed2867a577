#pragma once

#include "app/ops/text.h"
#include "app/settings/settings.h"
#include "engine/train/task.h"

namespace ddp {

// BERT's pre-training: to restore the masked tokens of a pair of passages, and to tell whether the
// two were swapped. The loss is the mean over the global batch's masked tokens, plus the mean over
// its pairs. The output is the masked tokens' logits.
class MaskedLanguage final : public Task {
 public:
  // Without `scores_order`, an evaluation's loss is that of the masked tokens alone.
  MaskedLanguage(ModelDescription description, Recipe recipe, int padding_id = 0,
                 bool scores_order = true)
      : description_(std::move(description)),
        recipe_(std::move(recipe)),
        padding_id_(padding_id),
        scores_order_(scores_order) {}

  Inputs inputs(Tape& tape) const override;
  Tensor forward(Tape& tape) const override;
  Evaluation metrics(std::span<const Sums> scores, int count) const override;
  LossTerms terms(double loss, std::span<const double> logged) const override {
    if (!scores_order_) return {{"lm_loss", loss}};
    return {{"lm_loss", loss - logged[0]}, {"sop_loss", logged[0]}};
  }

 private:
  GatherText gather(Tape& tape) const;

  ModelDescription description_;
  Recipe recipe_;
  int padding_id_;
  bool scores_order_;
};

}  // namespace ddp

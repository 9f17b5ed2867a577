#pragma once

#include "app/models/models.h"
#include "app/tasks/classification.h"

namespace ddp {

// A student learns a teacher's probabilities for the same pixels. It is tested as any classifier.
class Distillation final : public Classification {
 public:
  Distillation(const Classification& student, ModelDescription teacher)
      : Classification(student), teacher_(std::move(teacher)) {}

  Tensor forward(Tape& tape) const override {
    if (!tape.training) return Classification::forward(tape);
    const Inputs batch = inputs(tape);
    const Variable images = batch.at("pixel_values");
    // The teacher goes first, so that the student can reuse its activations' memory.
    const Variable teachers_logits = tape.without_training(
        [&] { return architecture_of(teacher_).forward(images, teacher_, {}); });
    const SoftLabels targets{teachers_logits, tape.like(teachers_logits)};
    tape.run(targets);

    // As in BinaryViT, the labels count only where images are mixed.
    const Variable logits = network_(images);
    add_weighted_loss(batch, logits, targets.labels, {}, recipe_.mixes() ? 0.9F : 1);
    if (recipe_.mixes()) add_weighted_loss(batch, logits, batch.at("labels"), criterion_, 0.1F);
    return logits;
  }

 private:
  ModelDescription teacher_;
};

}  // namespace ddp

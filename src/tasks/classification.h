#pragma once

#include "tasks/task.h"

namespace ddp {

// Each image has one right class.
class Classification final : public Task {
 public:
  // The report shows some of the `test` images.
  Classification(ModelDescription description, Recipe recipe, Dataset test = {})
      : description_(std::move(description)), recipe_(std::move(recipe)), test_(std::move(test)) {}

  Tensor forward(Tape& tape) const override;
  Evaluation metrics(std::span<const Sums> scores, int count) const override {
    return {.loss = scores[0].first / count, .accuracy = scores[0].second / count};
  }
  Answer answer(std::span<const float> logits) const override;
  void illustrate(Report& report) const override { report.test = test_; }

 private:
  ModelDescription description_;
  Recipe recipe_;
  Dataset test_;
};

std::vector<float> softmax(std::span<const float> logits);

}  // namespace ddp

#pragma once

#include "engine/train/task.h"

namespace ddp {

// The task in which each image has one right class. Its samples come from an ImageLoader.
class ClassificationTask : public Task {
 public:
  // From images of (count, height, width, channels) to their logits.
  using Network = std::function<Variable(Variable images)>;

  ClassificationTask(ImageShape shape, Network network, Criterion criterion = {})
      : shape_(shape), network_(std::move(network)), criterion_(criterion) {}

  Inputs inputs(Tape& tape) const override;
  Tensor forward(Tape& tape) const override;
  Evaluation metrics(std::span<const Sums> scores, int count) const override;
  bool has_classes() const override { return true; }

 protected:
  // Records the micro-batch's images and labels, and returns the operation that has them.
  Gather gather(Tape& tape, Augment augment = {}, bool is_reversed = false) const;

  // Adds a loss for these inputs. Their "sample_weights", if any, multiply each sample's.
  static void add_weighted_loss(const Inputs& batch, Variable logits, Tensor labels,
                                Criterion criterion, float weight = 1);

  ImageShape shape_;
  Network network_;
  Criterion criterion_;
};

}  // namespace ddp

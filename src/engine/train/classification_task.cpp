#include "engine/train/classification_task.h"

#include "engine/nn/layers.h"

namespace ddp {

Gather ClassificationTask::gather(Tape& tape, Augment augment, bool is_reversed) const {
  const int count = tape.micro_batch_size;
  const Gather op{.image = shape_,
                  .augment = augment,
                  .x = tape.input({count, shape_.height, shape_.width, shape_.channels}),
                  .labels = tape.input({count, 1}, Tensor::i32),
                  .is_reversed = is_reversed};
  tape.run(op);
  return op;
}

Inputs ClassificationTask::inputs(Tape& tape) const {
  const Gather batch = gather(tape);
  return {{"pixel_values", {batch.x, &tape}}, {"labels", {batch.labels, &tape}}};
}

void ClassificationTask::add_weighted_loss(const Inputs& batch, Variable logits, Tensor labels,
                                           Criterion criterion, float weight) {
  const auto weights = batch.find("sample_weights");
  add_loss(logits, labels, criterion, weight,
           weights != batch.end() ? weights->second : Variable());
}

Tensor ClassificationTask::forward(Tape& tape) const {
  const Inputs batch = inputs(tape);
  const Variable logits = network_(batch.at("pixel_values"));
  const Tensor labels = batch.at("labels");
  add_weighted_loss(batch, logits, labels, criterion_);
  if (!tape.training && logits.cols() > 5)
    tape.run(TopK{.k = 5, .score = tape.new_score(), .logits = logits, .labels = labels});
  return logits;
}

Evaluation ClassificationTask::metrics(std::span<const Sums> scores, int count) const {
  return {.loss = scores[0].first / count,
          .accuracy = scores[0].second / count,
          .top5 = scores.size() > 1 ? std::optional(scores[1].second / count) : std::nullopt};
}

}  // namespace ddp

#pragma once

#include "app/data/text/masking.h"
#include "app/models/models.h"
#include "app/ops/text.h"
#include "app/settings/settings.h"
#include "app/tasks/parameters_of.h"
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

  Inputs inputs(Tape& tape) const override {
    const GatherText batch = gather(tape);
    return {{"input_ids", {batch.ids, &tape}},
            {"attention_mask", {batch.is_attended, &tape}},
            {"token_type_ids", {batch.segments, &tape}},
            {"labels", {batch.labels, &tape}},
            {"next_sentence_label", {batch.is_swapped, &tape}}};
  }

  Tensor forward(Tape& tape) const override {
    tape.seed = recipe_.seed;
    tape.is_frozen = frozen_by(recipe_, description_);
    const GatherText batch = gather(tape);
    const int tokens = description_.seq_length;
    const Packing packing = pack(tape, batch.lengths, tokens);
    // Each sample's share of masked tokens is rounded, and is at least one.
    const int most = std::max(most_masked(recipe_.mask_prob, tokens - 3), 1);
    const Tensor labels =
        tape.packed_integers({.most = most, .share = recipe_.mask_prob, .more = 1});
    const Tensor scored =
        tape.packed_integers({.most = most + 1, .share = recipe_.mask_prob, .more = 2});
    const ListMasked masked{.tokens = tokens,
                            .offsets = packing.offsets,
                            .slot_of = tape.like(packing.origins),
                            .row_of = scored,
                            .origins = tape.like(scored),
                            .labels = labels,
                            .weights = tape.like(labels.with_type(Tensor::f32))};
    tape.run(masked);

    const TextInputs text{.ids = packed_ids(batch.ids, packing),
                          .segments = packed_ids(batch.segments, packing),
                          .packing = packing,
                          .padding_id = padding_id_,
                          .scored = {{masked.origins, tokens}, masked.row_of, masked.slot_of},
                          .masked = labels};
    const TextLogits logits =
        architecture_of(description_).forward_text(text, description_, recipe_);
    add_loss(tape, {.logits = logits.tokens, .labels = labels, .sample_weights = masked.weights});
    add_loss(tape, {.logits = logits.order, .labels = batch.is_swapped}, /*logged_as=*/0);
    if (!tape.training) tape.run(CountLabels{.score = tape.new_score(), .labels = labels});
    return logits.tokens;
  }

  Evaluation metrics(std::span<const Sums> scores, int count) const override {
    const double masked = std::max(scores[2].first, 1.0);
    const double of_order = scores_order_ ? scores[1].first / count : 0;
    const double loss = scores[0].first / masked + of_order;
    return {
        .loss = loss, .accuracy = scores[0].second / masked, .terms = terms(loss, {&of_order, 1})};
  }

  LossTerms terms(double loss, std::span<const double> logged) const override {
    if (!scores_order_) return {{"lm_loss", loss}};
    return {{"lm_loss", loss - logged[0]}, {"sop_loss", logged[0]}};
  }

 private:
  GatherText gather(Tape& tape) const {
    const auto integers = [&](int cols) {
      return tape.input({tape.micro_batch_size, cols}, Tensor::i32);
    };
    const int tokens = description_.seq_length;
    const GatherText batch{.ids = integers(tokens),
                           .is_attended = integers(tokens),
                           .segments = integers(tokens),
                           .labels = integers(tokens),
                           .lengths = integers(1),
                           .is_swapped = integers(1)};
    tape.run(batch);
    return batch;
  }

  ModelDescription description_;
  Recipe recipe_;
  int padding_id_;
  bool scores_order_;
};

}  // namespace ddp

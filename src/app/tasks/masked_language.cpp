#include "app/tasks/masked_language.h"

#include "app/data/text/masking.h"
#include "app/models/models.h"
#include "app/tasks/parameters_of.h"

namespace ddp {

GatherText MaskedLanguage::gather(Tape& tape) const {
  const auto integers = [&](int cols) {
    return tape.input({tape.micro_batch_size, cols}, Tensor::i32);
  };
  const int tokens = description_.seq_length;
  const GatherText batch{.ids = integers(tokens),
                         .is_attended = integers(tokens),
                         .segments = integers(tokens),
                         .labels = integers(tokens),
                         .lengths = integers(1),
                         .is_swapped = integers(1),
                         .weights = tape.input({tape.micro_batch_size, 1})};
  tape.run(batch);
  return batch;
}

Inputs MaskedLanguage::inputs(Tape& tape) const {
  const GatherText batch = gather(tape);
  return {{"input_ids", {batch.ids, &tape}},
          {"attention_mask", {batch.is_attended, &tape}},
          {"token_type_ids", {batch.segments, &tape}},
          {"labels", {batch.labels, &tape}},
          {"next_sentence_label", {batch.is_swapped, &tape}}};
}

Tensor MaskedLanguage::forward(Tape& tape) const {
  tape.seed = recipe_.seed;
  tape.is_frozen = frozen_by(recipe_, description_);
  const GatherText batch = gather(tape);
  const int count = tape.micro_batch_size;
  const int slots = std::max(most_masked(recipe_.mask_prob, description_.seq_length - 3), 1);
  const ListMasked masked{.labels = batch.labels,
                          .slot_of = tape.like(batch.labels),
                          .token_of = tape.like(batch.labels, {count, slots}),
                          .slot_labels = tape.like(batch.labels, {count, slots, 1})};
  tape.run(masked);

  const TextInputs text{.ids = {batch.ids, &tape},
                        .segments = {batch.segments, &tape},
                        .lengths = batch.lengths,
                        .padding_id = padding_id_,
                        .masked = {masked.slot_of, masked.token_of}};
  const TextLogits logits = architecture_of(description_).forward_text(text, description_, recipe_);
  add_loss(
      tape,
      {.logits = logits.tokens, .labels = masked.slot_labels, .sample_weights = batch.weights});
  add_loss(tape, {.logits = logits.order, .labels = batch.is_swapped}, /*logged_as=*/0);
  if (!tape.training)
    tape.run(CountLabels{.score = tape.new_score(), .labels = masked.slot_labels});
  return logits.tokens;
}

Evaluation MaskedLanguage::metrics(std::span<const Sums> scores, int count) const {
  const double masked = std::max(scores[2].first, 1.0);
  const double of_order = scores_order_ ? scores[1].first / count : 0;
  const double loss = scores[0].first / masked + of_order;
  return {
      .loss = loss, .accuracy = scores[0].second / masked, .terms = terms(loss, {&of_order, 1})};
}

}  // namespace ddp

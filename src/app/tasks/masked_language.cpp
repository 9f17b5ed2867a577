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
  const GatherText batch{{},
                         integers(tokens),
                         integers(tokens),
                         integers(tokens),
                         integers(tokens),
                         integers(1),
                         integers(1),
                         tape.input({tape.micro_batch_size, 1})};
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
  const ListMasked masked{batch.labels, tape.like(batch.labels),
                          tape.like(batch.labels, {count, slots}),
                          tape.like(batch.labels, {count, slots, 1})};
  tape.run(masked);

  const TextLogits logits = architecture_of(description_)
                                .forward_text({{batch.ids, &tape},
                                               {batch.segments, &tape},
                                               batch.lengths,
                                               padding_id_,
                                               {masked.slot_of, masked.token_of}},
                                              description_, recipe_);
  const Variable tokens = cast(logits.tokens, Tensor::f32);
  Loss of_tokens{{}, {}, 1, tokens, masked.slot_labels};
  of_tokens.sample_weights = batch.weights;
  add_loss(tape, of_tokens);
  add_loss(tape, {{}, {}, 1, cast(logits.order, Tensor::f32), batch.is_swapped}, /*is_apart=*/true);
  if (!tape.training) tape.run(CountLabels{{}, tape.scores++, masked.slot_labels});
  return tokens;
}

Evaluation MaskedLanguage::metrics(std::span<const Sums> scores, int count) const {
  const double masked = std::max(scores[2].first, 1.0);
  const double of_order = scores_order_ ? scores[1].first / count : 0;
  const double loss = scores[0].first / masked + of_order;
  return {
      .loss = loss, .accuracy = scores[0].second / masked, .terms = terms(loss, {&of_order, 1})};
}

}  // namespace ddp
